"""The methods that contrast a statement's negative answer with its positive one, after erasing which is which."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from hf_icv.backbone.layout import Layout
from hf_icv.maths.classifiers import fit_ccs, fit_logistic
from hf_icv.maths.metrics import auroc
from hf_icv.maths.vincs import VincsFitter, Weights
from hf_icv.probes.readout import Readout, earliest_informative, platt
from hf_icv.probes.truth.config import ProbeConfig
from hf_icv.probes.truth.method import LayerFit, Rows, TruthMethod, select
from hf_icv.probes.truth.statements import Statement, Texts, encode_contrasts
from hf_icv.registry import TRUTH_METHODS
from hf_icv.tokens.tokenizing import Tokenizer


class ContrastPairs:
    """One layer's training activations [examples, templates, 2, hidden], with the statistics that all methods share.

    Unless `supervised`, the labels only orient and calibrate a direction that was found without them.
    """

    def __init__(
        self,
        x: Tensor,
        labels: Tensor,
        erase: Iterable[str],
        *,
        supervised: bool = True,
        device: torch.device | None = None,
        groups: Tensor | None = None,
        whiten: bool | None = None,
    ) -> None:
        self.x, self.labels = x, labels
        self.fitter = VincsFitter(x.shape[-1], erase=erase, whiten=bool(whiten))
        self.fitter.update(x.to(device), labels if supervised else None, groups=groups)

    def erased(self) -> Tensor:
        return self.fitter.eraser(self.x.to(self.fitter.eraser.mean))

    def readout(self, config: ProbeConfig) -> Readout:
        """By the config's method."""
        method = cast(type[Contrast], TRUTH_METHODS.find(config.method, "method"))
        return self.along(method.direction(self, config))

    def along(self, direction: Tensor) -> Readout:
        """Choose the sign of a direction w by AUROC, and calibrate it. Erasure P is oblique, so Pᵀw scores."""
        eraser, known = self.fitter.eraser, ~self.labels.isnan()
        direction, labels = direction.to(eraser.mean), self.labels[known]
        scorer = eraser.pull_back(direction).float()
        raw = Readout(direction.float().cpu(), scorer.cpu(), offset=float(scorer.double() @ eraser.mean))
        found = margins(raw, select(self.x, known))
        if auroc(found, labels) < 0.5:
            raw, found = Readout(-raw.direction, -raw.scorer, -raw.offset), -found
        slope, intercept = platt(found, labels)
        return replace(raw, gap=abs(float((found * (2 * labels - 1)).mean())), slope=slope, intercept=intercept)


def margins(readout: Readout, x: Tensor) -> Tensor:
    """The positive minus the negative projection of `x` [examples, templates, 2, hidden], averaged over templates."""
    return readout.project(x).diff(dim=-1).mean(dim=(-2, -1))


def in_pairs(x: Tensor) -> Tensor:
    """[examples, texts, hidden] as [examples, templates, 2, hidden]."""
    return torch.unflatten(x, 1, (-1, 2))


class Contrast(TruthMethod):
    """A subclass defines `direction`."""

    reads_answers = True

    @staticmethod
    @abstractmethod
    def direction(pairs: ContrastPairs, config: ProbeConfig) -> Tensor:
        """A unit vector among the erased activations, of either sign."""

    def encode(self, tokenizer: Tokenizer, statements: Sequence[Statement], layout: Layout) -> Texts:
        return encode_contrasts(tokenizer, statements, self.templates, self.chat, layout)

    def fit_layer(self, x: Tensor, rows: Rows, config: ProbeConfig) -> LayerFit:
        def fit(mask: Tensor) -> Readout:
            some, labels, erase = in_pairs(select(x, mask)), rows.labels[mask], config.erase or ()
            return ContrastPairs(some, labels, erase, supervised=rows.labelled, whiten=config.whiten).readout(config)

        fitted = ~rows.held_out
        readout = fit(fitted)
        if rows.choosing.any():
            trial, choosing = fit(fitted & ~rows.choosing), rows.choosing
        else:  # too few to set any aside
            trial, choosing = readout, fitted & ~rows.labels.isnan()
        return LayerFit(readout, self.log_odds(trial, select(x, choosing)), rows.labels[choosing])

    def choose_layer(self, unseen: Mapping[int, Tensor], labels: Tensor) -> int:
        return earliest_informative({layer: float(auroc(each, labels)) for layer, each in unseen.items()})

    def project(self, readout: Readout, x: Tensor) -> Tensor:
        return readout.project(in_pairs(x))

    def log_odds(self, readout: Readout, x: Tensor) -> Tensor:
        return readout.log_odds(margins(readout, in_pairs(x)))


class Vincs(Contrast):
    """The top eigenvector of αV − βI − γC + σS."""

    def needs_labels(self, config: ProbeConfig) -> bool:
        weights = cast(Weights, config.weights)
        return not (weights.variance or weights.covariance)

    @staticmethod
    def direction(pairs: ContrastPairs, config: ProbeConfig) -> Tensor:
        return pairs.fitter.direction(**cast(Weights, config.weights)._asdict())


class Crc(Vincs):
    """Contrastive representation clustering: the top principal component of the pairs' differences."""

    fixed_weights = Weights(1, 0, 1, 0)


class MeanDifference(Vincs):
    """The true texts' mean minus the false ones'."""

    fixed_weights = Weights(0, 0, 0, 1)


class Ccs(Contrast):
    """Contrast-consistent search."""

    def needs_labels(self, config: ProbeConfig) -> bool:
        return False

    @staticmethod
    def direction(pairs: ContrastPairs, config: ProbeConfig) -> Tensor:
        return fit_ccs(pairs.erased(), config.seed)


class Logistic(Contrast):
    """Logistic regression on which text of each pair is the true one."""

    @staticmethod
    def direction(pairs: ContrastPairs, config: ProbeConfig) -> Tensor:
        return fit_logistic(pairs.erased(), pairs.labels)
