"""`VincsFitter`: variance, invariance, negative covariance and supervision, on tensors."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from numbers import Real
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hf_icv.maths.leace import Eraser
from hf_icv.maths.moments import ContrastStatistics
from hf_icv.maths.solvers import top_eigenvector

CONCEPTS = ("choice", "template")

_SLICE_NUMBERS = 2**25  # how much of an update is copied at a time
_SHRINKAGE = 0.3  # of the within-class covariance, as a share of its mean eigenvalue


class Weights(NamedTuple):
    """A named tuple of the weights of VINC-S's four terms: α, β, γ and σ."""

    variance: float = 1.0
    invariance: float = 2.0
    covariance: float = 1.0
    supervision: float = 256.0

    def override(self, *values: float | None) -> "Weights":
        """A checked copy with four new values. Wherever you pass `None`, the old value is kept."""
        weights = Weights(*(old if new is None else new for old, new in zip(self, values, strict=True)))
        for name, weight in weights._asdict().items():
            if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
                raise ValueError(
                    f"{name} must be finite and not negative, but it is {weight!r}. The objective already "
                    "subtracts the terms that it penalises."
                )
        if not (weights.variance or weights.covariance or weights.supervision):
            raise ValueError(
                "variance, covariance and supervision are all 0. Invariance alone finds a direction along "
                "which nothing varies, so give one of the other three a positive weight."
            )
        return Weights(*map(float, weights))


def default_weights(*, whiten: bool | None) -> Weights:
    """Against the noise, a few labels would overrule all the other examples if σ were large."""
    return Weights(supervision=4.0) if whiten else Weights()


def check_erase(erase: Iterable[str]) -> tuple[str, ...]:
    concepts = [erase] if isinstance(erase, str) else list(erase)
    if any(concept not in CONCEPTS for concept in concepts):
        raise ValueError(f"erase must be a subset of {CONCEPTS}, not {erase!r}.")
    return tuple(concept for concept in CONCEPTS if concept in concepts)


class VincsFitter:
    """Runs VINC-S on your own hidden states, one batch at a time, in O(hidden²) memory.

    Its direction is the top eigenvector of A = αV − βI − γC + σS.

    Args:
        variance, invariance, covariance, supervision: The weights α, β, γ and σ. By default (1, 2, 1, 256), and with
            `whiten` (1, 2, 1, 4).
        erase: What LEACE erases first. It is any subset of `("choice", "template")`.
        ema: The share of its weight that old data keeps with each new example. With `None`, nothing is forgotten.
        whiten: Whether to solve A against the within-class covariance, and to scale σ by the share of examples that
            are labelled. Every term is then in units of the noise, so a weight means the same on any model.
    """

    def __init__(
        self,
        hidden_size: int,
        *,
        variance: float | None = None,
        invariance: float | None = None,
        covariance: float | None = None,
        supervision: float | None = None,
        erase: Iterable[str] = CONCEPTS,
        ema: float | None = None,
        whiten: bool = False,
    ) -> None:
        if ema is not None and not 0 < ema <= 1:
            raise ValueError(f"ema is the retention per example, above 0 and up to 1, such as 0.999. Got {ema}.")
        self.hidden_size = hidden_size
        self.weights = default_weights(whiten=whiten).override(variance, invariance, covariance, supervision)
        self._erase, self._whiten = check_erase(erase), whiten
        self._retention = 1.0 if ema is None else ema
        self._examples = 0
        self._statistics: ContrastStatistics | None = None
        self._eraser: Eraser | None = None

    def update(
        self,
        x: Tensor,
        labels: Tensor | Sequence[float | None] | None = None,
        *,
        groups: Iterable[Hashable] | None = None,
    ) -> Self:
        """Add hidden states of shape `[examples, templates, 2, hidden]`, and return the fitter.

        Index 1 of the third axis is the positive answer. A label is 1 if that answer is true, 0 if not, or NaN.
        `groups` names each example's subject. Every group is centred on its own, and their differences are erased.
        """
        x = torch.as_tensor(x).detach()
        if x.ndim != 4 or x.shape[2:] != (2, self.hidden_size) or not x.shape[1]:
            raise ValueError(f"x has shape {list(x.shape)}, not [examples, templates, 2, {self.hidden_size}].")
        if x.numel() and not torch.stack(x.aminmax()).isfinite().all():
            raise ValueError("x holds NaN or infinity. If the model ran in float16, use bfloat16.")
        known, names = check_labels(labels, len(x)), check_groups(groups, len(x))
        if not len(x):
            return self
        statistics = self._prepare(x.shape[1], x.device, len(x))
        device = statistics.signed_gaps.device
        size = max(1, _SLICE_NUMBERS // x[0].numel())
        for first in range(0, len(x), size):
            end, members = min(first + size, len(x)), defaultdict(list)
            for row in range(first, end):
                members[names[row]].append(row)
            statistics.fade(self._retention ** (end - first))
            for group, rows in members.items():
                weights = self._retention ** (end - 1 - torch.tensor(rows, dtype=torch.float64))
                if weights.any():  # all that is older has faded to nothing
                    part = x[first:end] if len(members) == 1 else x[rows]
                    statistics.update(group, part.to(device), known[rows].to(device), weights.to(device))
        return self

    def merge(self, other: "VincsFitter") -> Self:
        """Add another fitter's data, and return this fitter. With `ema`, that data counts as the more recent."""
        if other is self or (other.hidden_size, other._retention) != (self.hidden_size, self._retention):
            raise ValueError("merge takes another fitter with the same hidden_size and ema.")
        if (theirs := other._statistics) is not None:
            statistics = self._prepare(theirs.templates, theirs.signed_gaps.device, other._examples)
            statistics.fade(self._retention**other._examples)
            statistics.merge(theirs)
        return self

    @property
    def eraser(self) -> Eraser:
        """The fitted LEACE map: call it on activations. `eraser.pull_back(w)` is Pᵀw, which scores raw ones."""
        if self._eraser is None:
            self._eraser = self._gathered().eraser(self._erase)
        return self._eraser

    def direction(
        self,
        *,
        variance: float | None = None,
        invariance: float | None = None,
        covariance: float | None = None,
        supervision: float | None = None,
    ) -> Tensor:
        """The float32 unit direction, which points towards true if there are labels. Any weights apply just once."""
        weights = self.weights.override(variance, invariance, covariance, supervision)
        statistics = self._gathered()
        self._check_supervision(weights, statistics)
        eraser, gap = self.eraser, statistics.truth_gap()
        if eraser.left.shape[1] >= self.hidden_size:
            raise ValueError("Erasure leaves no direction, since there are so many groups or templates. Use fewer.")
        if self._whiten:
            labelled = float(statistics.label_weights.sum()) / statistics.weight
            weights = weights._replace(supervision=weights.supervision * labelled)
        matrix = statistics.objective(*weights)
        magnitude = float(torch.linalg.vector_norm(matrix))
        if magnitude == 0:
            raise ValueError("The activations are the same for every example, so there is no direction to find.")
        matrix /= magnitude
        direction = (
            _top_whitened(matrix, statistics.within_classes(), eraser) if self._whiten else _top_erased(matrix, eraser)
        )
        lean = direction @ eraser.project(gap) if gap.any() else direction[direction.abs().argmax()]
        return (direction if lean >= 0 else -direction).float()

    def _prepare(self, templates: int, device: torch.device, examples: int) -> ContrastStatistics:
        if self._statistics is None:
            # MPS has no float64.
            device = torch.device("cpu") if device.type == "mps" else device
            self._statistics = ContrastStatistics(templates, self.hidden_size, device)
        if templates != self._statistics.templates:
            raise ValueError(f"The data has {templates} templates, but earlier data had {self._statistics.templates}.")
        self._examples += examples
        self._eraser = None
        return self._statistics

    def _gathered(self) -> ContrastStatistics:
        if self._statistics is None or self._examples < 2:
            raise ValueError(f"Too few examples: a covariance needs at least 2, and there are {self._examples}.")
        if len(self._statistics.common.weights) == self._examples:
            raise ValueError("Every group has just one example, so nothing is left once they are centred.")
        return self._statistics

    def _check_supervision(self, weights: Weights, statistics: ContrastStatistics) -> None:
        classes = int((statistics.label_weights > 0).sum())
        if classes == 0 and not (weights.variance or weights.covariance):
            raise ValueError("Supervision alone needs labels. Pass them to update, or give variance a weight.")
        if classes == 1 and weights.supervision and "choice" in self._erase:
            raise ValueError(
                "The labels hold one class only, so supervision would learn the choice, which is erased. "
                "Label examples of both classes, or set supervision=0."
            )


def _top_erased(matrix: Tensor, eraser: Eraser) -> Tensor:
    """The top eigenvector of PAPᵀ, for an A of norm 1 or less."""
    # What P annihilates has eigenvalue 0, and would win if all the others were negative. Sink it.
    annihilated = torch.linalg.qr(eraser.right).Q

    def multiply(columns: Tensor) -> Tensor:
        x = columns.to(matrix)
        product: Tensor = eraser.project(matrix @ eraser.pull_back(x)) - annihilated @ (annihilated.T @ x)
        return product.cpu()

    return top_eigenvector(multiply, len(matrix)).to(matrix)


def _top_whitened(matrix: Tensor, noise: Tensor, eraser: Eraser) -> Tensor:
    """The unit w with the highest wᵀAw / wᵀ(noise)w, among those that read nothing erased. So Pᵀw = w."""
    noise.diagonal().add_(_SHRINKAGE * float(noise.trace()) / len(noise) or 1.0)
    whiten = partial(torch.linalg.solve_triangular, factor := torch.linalg.cholesky(noise), upper=False)
    matrix, erased = whiten(whiten(matrix).T), torch.linalg.qr(whiten(eraser.left)).Q
    top = _top_erased(matrix / torch.linalg.vector_norm(matrix), Eraser(eraser.mean, erased, erased))
    return normalize(torch.linalg.solve_triangular(factor.T, top[:, None], upper=True)[:, 0], dim=0)


def is_missing(value: object) -> bool:
    """`None`, or what NumPy or pandas has for an empty cell."""
    return value is None or (not isinstance(value, str) and str(value) in ("nan", "<NA>"))


def check_groups(groups: Iterable[Hashable] | None, count: int) -> list[Hashable]:
    if groups is None:
        return [None] * count
    names = groups.tolist() if hasattr(groups, "tolist") else list(groups)
    if isinstance(groups, str) or len(names) != count or not all(isinstance(name, Hashable) for name in names):
        raise ValueError(f"groups must have a name or a number for each of the {count} examples.")
    return [None if is_missing(name) else name for name in names]


def check_labels(labels: Iterable[object] | None, count: int) -> Tensor:
    """Float64 labels, with NaN for unknown."""
    if labels is None:
        return torch.full((count,), math.nan, dtype=torch.float64)
    values = [None if is_missing(each) else each for each in (labels.tolist() if hasattr(labels, "tolist") else labels)]
    if len(values) != count:
        raise ValueError(f"There are {len(values)} labels for {count} examples. Give one each, None if unknown.")
    for index, value in enumerate(values):
        if value not in (0, 1, None):
            hint = " −1 could mean false or unknown, so it is not taken for either." if value == -1 else ""
            raise ValueError(f"labels[{index}] is {value!r}. A label is 0, 1, or None or NaN if unknown.{hint}")
    return torch.tensor([math.nan if value is None else value for value in values], dtype=torch.float64)
