"""Turn a direction at one layer into oriented, calibrated probabilities, and measure those."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from hf_icv.linalg.leace import Eraser
from hf_icv.records import Record
from hf_icv.stats.metrics import auroc, auroc_interval, calibration_error

_INFORMATIVE = 0.95
_CONFIDENT = math.log(0.8 / 0.2)
_CONFIDENTLY_WRONG = 0.01  # of all the statements, so that the hardest kind among them stays under a twentieth


class Figures(Record):
    """How well probabilities match held-out labels."""

    auroc: float
    auroc_interval: tuple[float, float]
    accuracy: float
    calibration_error: float


@dataclass(frozen=True)
class Readout:
    """One layer's probe. Erasure is oblique, so the direction w steers and Pᵀw scores."""

    direction: Tensor
    scorer: Tensor
    offset: float = 0.0
    gap: float = 0.0
    """The distance between the true and the false mean along `direction`."""
    slope: float = 1.0
    intercept: float = 0.0

    @classmethod
    def fit(cls, direction: Tensor, eraser: Eraser, x: Tensor, labels: Tensor) -> "Readout":
        """Choose the sign by AUROC and calibrate, on labelled training activations."""
        direction = direction.to(eraser.mean)
        scorer = eraser.pull_back(direction).float()
        raw = cls(direction.float().cpu(), scorer.cpu(), offset=float(scorer.double() @ eraser.mean))
        margins = raw.margins(x)
        if auroc(margins, labels) < 0.5:
            raw, margins = cls(-raw.direction, -raw.scorer, -raw.offset), -margins
        slope, intercept = platt(margins, labels)
        return replace(raw, gap=abs(float((margins * (2 * labels - 1)).mean())), slope=slope, intercept=intercept)

    def cautious(self, unseen: Tensor, labels: Tensor) -> Self:
        """With probabilities moved towards 0.5, until few `unseen` log-odds are on the wrong side of 0.2 or 0.8."""
        errors = (unseen * (1 - 2 * labels)).sort(descending=True).values
        factor = _CONFIDENT / max(float(errors[math.ceil(_CONFIDENTLY_WRONG * len(labels))]), _CONFIDENT)
        return replace(self, slope=factor * self.slope, intercept=factor * self.intercept)

    def project(self, x: Tensor) -> Tensor:
        """w · P(x − μ), in float64 because x is mostly μ."""
        return (x.double() @ self.scorer.to(x.device, torch.float64)).cpu() - self.offset

    def margins(self, x: Tensor) -> Tensor:
        """Full ensembling: the positive minus the negative projection, averaged over templates."""
        return self.project(x).diff(dim=-1).mean(dim=(-2, -1))

    def log_odds(self, x: Tensor) -> Tensor:
        """[examples] from `x` [examples, templates, 2, hidden]."""
        return self.slope * self.margins(x) + self.intercept


def platt(scores: Tensor, labels: Tensor) -> tuple[float, float]:
    """Slope and intercept of Platt scaling. Its softened targets keep them finite for separable classes."""
    from sklearn.linear_model import LogisticRegression

    positives, negatives = labels.sum(), (1 - labels).sum()
    targets = torch.where(labels == 1, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    mean, spread = float(scores.mean()), float(scores.std()) or 1.0
    standard = ((scores - mean) / spread).repeat(2)[:, None]
    classes = [1] * len(labels) + [0] * len(labels)
    fitted = LogisticRegression(C=1e6, tol=1e-8).fit(
        standard.numpy(), classes, sample_weight=torch.cat([targets, 1 - targets]).numpy()
    )
    # A negative slope would undo the sign that AUROC chose.
    slope = max(float(fitted.coef_[0, 0]), 0.01) / spread
    return slope, float(fitted.intercept_[0]) - slope * mean


def measure(log_odds: Tensor, labels: Tensor) -> Figures:
    """Both tensors are [examples]."""
    area, positives = float(auroc(log_odds, labels)), int(labels.sum())
    return Figures(
        auroc=area,
        auroc_interval=auroc_interval(area, positives, len(labels) - positives),
        accuracy=float(((log_odds > 0) == (labels == 1)).double().mean()),
        calibration_error=calibration_error(log_odds.sigmoid(), labels),
    )


def earliest_informative(aurocs: dict[int, float]) -> int:
    """The first layer whose AUROC − ½ reaches 95% of the best layer's."""
    best = max(aurocs.values()) - 0.5
    return min(layer for layer, area in aurocs.items() if area - 0.5 >= min(best, _INFORMATIVE * best))


def best_predicting(log_odds: Mapping[int, Tensor], labels: Tensor) -> int:
    """The layer with the least log loss. Unlike the AUROC, that tells apart layers which all separate the classes."""
    return min(log_odds, key=lambda layer: float(binary_cross_entropy_with_logits(log_odds[layer], labels)))
