"""Tell whether a statement is like those that a probe was validated on, from its activations."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from hf_icv.maths.solvers import spread_of

_AXES = 16
_TEXTS = 4  # of each example. Further ones are paraphrases, and would only add to the file.
_MOST_ROWS = 1024
# On statements of one form, the held-out ones' ninth decile times this flags a few in a hundred. Other forms lie at
# twice that decile or more.
_QUANTILE, _MARGIN = 0.9, 1.3
# A new subject shifts all its statements' log-odds by an unknown amount, so their order says more than their size.
_SUREST = math.log(0.75 / 0.25)


@dataclass(frozen=True)
class Familiarity:
    """The main axes along which the fitted statements vary, and how far from those a familiar one may lie.

    Activations are [examples, texts, hidden].
    """

    centre: Tensor
    spread: Tensor
    axes: Tensor
    limit: float

    @classmethod
    def fit(cls, fitted: Tensor, held_out: Tensor) -> Self:
        """The limit comes from held-out statements, since the fitted ones lie closer to their own axes."""
        rows = _rows(fitted[torch.linspace(0, len(fitted) - 1, min(len(fitted), _MOST_ROWS)).round().long()])
        centre, spread = rows.mean(dim=0), spread_of(rows)
        axes = torch.linalg.svd((rows - centre) / spread, full_matrices=False).Vh[: min(_AXES, len(rows) // 2)]
        unbounded = cls(centre, spread, axes.contiguous(), 0.0)
        limit = _MARGIN * float(unbounded.distances(held_out).cpu().quantile(_QUANTILE))
        return cls(centre.cpu(), spread.cpu(), unbounded.axes.cpu(), limit)

    def has_width(self, width: int) -> bool:
        """Whether these tensors could have been fitted on a model of this width."""
        fits = self.centre.shape in ((2 * width,), (_TEXTS * width,))
        return fits and self.centre.shape == self.spread.shape == self.axes.shape[1:] and bool((self.spread > 0).all())

    def distances(self, x: Tensor) -> Tensor:
        """The length of what the axes leave unexplained, in standard deviations."""
        rows = (_rows(x) - self.centre) / self.spread
        lengths: Tensor = torch.linalg.vector_norm(rows - rows @ self.axes.T @ self.axes, dim=1)
        return lengths

    def unfamiliar(self, x: Tensor) -> Tensor:
        if _rows(x).shape[1] != len(self.centre):  # clusters of another length than the fitted examples
            return torch.ones(len(x), dtype=torch.bool)
        return self.distances(x) > self.limit


def in_doubt(log_odds: Tensor) -> Tensor:
    """The log-odds of unfamiliar statements: bounded, and in the same order."""
    return log_odds / (1 + log_odds.abs() / _SUREST)


def _rows(x: Tensor) -> Tensor:
    return x[:, :_TEXTS].flatten(1)
