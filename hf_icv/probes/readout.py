"""Turn a direction at one layer into oriented, calibrated probabilities, and measure those."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from hf_icv.backbone.devices import send
from hf_icv.maths.metrics import auroc, auroc_interval, calibration_error
from hf_icv.records import Record

_INFORMATIVE = 0.95
_CONFIDENT = math.log(0.8 / 0.2)
_CONFIDENTLY_WRONG = 0.01  # of all the statements, so that the hardest kind among them stays under a twentieth


class Figures(Record):
    """How well a probe's probabilities match the held-out labels. `auroc_interval` is a 95% interval."""

    auroc: float
    auroc_interval: tuple[float, float]
    accuracy: float
    calibration_error: float


@dataclass(frozen=True)
class Readout:
    """One layer's probe."""

    direction: Tensor
    """The unit vector that steers towards label 1."""
    scorer: Tensor
    """What activations are multiplied by. It differs from `direction`, since it looks past what else varies."""
    offset: float = 0.0
    gap: float = 0.0
    """The distance between the true and the false mean along `direction`."""
    slope: float = 1.0
    intercept: float = 0.0

    def cautious(self, unseen: Tensor, labels: Tensor) -> Self:
        """With probabilities moved towards 0.5, until few `unseen` log-odds are on the wrong side of 0.2 or 0.8."""
        errors = (unseen * (1 - 2 * labels)).sort(descending=True).values
        factor = _CONFIDENT / max(float(errors[math.ceil(_CONFIDENTLY_WRONG * len(labels))]), _CONFIDENT)
        return replace(self, slope=factor * self.slope, intercept=factor * self.intercept)

    def project(self, x: Tensor) -> Tensor:
        """[...] from `x` [..., size of the scorer], in float64 because `x` is mostly its mean."""
        return (x.double() @ send(self.scorer, x.device).double()).cpu() - self.offset

    def log_odds(self, margins: Tensor) -> Tensor:
        return self.slope * margins + self.intercept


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
