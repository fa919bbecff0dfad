"""Streaming means and scatter, and those of contrast pairs, from which every VINC-S term and the erasure follow."""

from collections import defaultdict
from collections.abc import Collection, Hashable

import numpy as np
import scipy
import torch
from torch import Tensor

from hf_icv.maths.leace import Eraser, shrink_

_PANEL = 512


def zero_matrix(size: int, device: torch.device) -> Tensor:
    """In float64. NumPy asks the system for huge pages, which makes a large one several times faster to fill."""
    if device.type == "cpu":
        return torch.from_numpy(np.zeros((size, size)))
    return torch.zeros(size, size, dtype=torch.float64, device=device)


class Moments:
    """The means of some rows in each group of examples, and their pooled scatter about those means, in float64.

    Batches are centred before they are multiplied, and combined by Chan's formula, so that nothing is
    computed as a difference of two large numbers.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.weights: dict[Hashable, float] = {}
        self.means: dict[Hashable, Tensor] = {}
        self.scatter = zero_matrix(size, device)

    def update_(self, group: Hashable, x: Tensor, weights: Tensor, origin: Tensor) -> None:
        """Add `origin` [rows, size] + `x` [rows, examples, size], with one weight an example. It overwrites `x`.

        Products are taken in the dtype of `x`. With the origin near the mean, float32 loses next to nothing.
        """
        weight = float(weights.sum())
        mean = (weights / weight).to(x) @ x
        _add_gram(self.scatter, x.sub_(mean[:, None]).mul_(weights.sqrt().to(x)[:, None]).flatten(0, 1))
        self._take_mean(group, origin + mean, weight)

    def merge(self, other: "Moments") -> None:
        self.scatter += other.scatter.to(self.scatter)
        for group, mean in other.means.items():
            self._take_mean(group, mean.to(self.scatter), other.weights[group])

    def fade(self, factor: float) -> None:
        """Scale the weight of all that has been seen."""
        if factor != 1:
            self.weights = {group: weight * factor for group, weight in self.weights.items()}
            self.scatter *= factor

    def _take_mean(self, group: Hashable, mean: Tensor, weight: float) -> None:
        """Take in another mean, and the scatter between the two."""
        if earlier := self.weights.get(group):
            gap, share = mean - self.means[group], weight / (earlier + weight)
            self.scatter.addmm_(gap.T, gap, alpha=earlier * share)
            mean, weight = self.means[group] + share * gap, earlier + weight
        self.means[group], self.weights[group] = mean, weight


def _add_gram(total: Tensor, rows: Tensor) -> None:
    """total += rowsᵀ rows. Torch has no symmetric product, so compute the upper panels and mirror them."""
    for start in range(0, len(total), _PANEL):
        stop = start + _PANEL
        total[start:stop, start:] += rows[:, start:stop].T @ rows[:, start:]
        total[stop:, start:stop] = total[start:stop, stop:].T


class ContrastStatistics:
    """Streaming statistics of x[example, template, choice], in three d×d matrices and the means of each group.

    An orthonormal change of basis turns each example's 2k rows into a *common* row ∝ x̄₊ + x̄₋, a *contrast*
    row ∝ x̄₊ − x̄₋, and k − 1 *paraphrase* rows for each choice. The first two give V and C, the last I, and
    all three together the total covariance.
    """

    def __init__(self, templates: int, size: int, device: torch.device) -> None:
        self.templates = templates
        self.common, self.contrast = Moments(size, device), Moments(size, device)
        self.paraphrase = Moments(size, device) if templates > 1 else None
        self.squared_weights: defaultdict[Hashable, float] = defaultdict(float)
        self.label_weights = torch.zeros(2, dtype=torch.float64, device=device)
        self.signed_gaps = torch.zeros(size, dtype=torch.float64, device=device)  # Σ weight · (true − false)

    @property
    def _moments(self) -> list[Moments]:
        return [moments for moments in (self.common, self.contrast, self.paraphrase) if moments is not None]

    @property
    def weight(self) -> float:
        return sum(self.common.weights.values())

    @property
    def effective_examples(self) -> float:
        """Kish's count: how many equally weighted examples would be worth as much."""
        return self.weight**2 / sum(self.squared_weights.values())

    @property
    def freedom(self) -> float:
        """The number of examples less one for each group, generalised to weights."""
        return sum(each - self.squared_weights[group] / each for group, each in self.common.weights.items() if each)

    def update(self, group: Hashable, x: Tensor, labels: Tensor, weights: Tensor) -> None:
        """Add `x` [examples, templates, 2, hidden] of one group, with a label and a weight for each example."""
        k = self.templates
        # Only on a CPU, where it halves the time: a GPU may be set to multiply float32 with fewer digits.
        precision = torch.float32 if x.dtype != torch.float64 and x.device.type == "cpu" else torch.float64
        basis, cells = _basis(k).to(x.device), x.flatten(1, 2).transpose(0, 1).to(precision)
        origin = cells.mean(dim=1)
        near_zero = torch.sub(cells, origin[:, None], out=cells.new_empty(cells.shape))
        rows, origin = torch.tensordot(basis.to(precision), near_zero, dims=1), basis @ origin.double()

        false, true = weights * (labels == 0), weights * (labels == 1)
        self.squared_weights[group] += float(weights.square().sum())
        self.label_weights += torch.stack([false.sum(), true.sum()])
        self.signed_gaps += ((true - false) @ (origin[1] + rows[1])) * (2 / k) ** 0.5
        for moments, part in zip(self._moments, (slice(1), slice(1, 2), slice(2, None)), strict=False):
            moments.update_(group, rows[part], weights, origin[part])

    def merge(self, other: "ContrastStatistics") -> None:
        for mine, theirs in zip(self._moments, other._moments, strict=True):
            mine.merge(theirs)
        for group, weight in other.squared_weights.items():
            self.squared_weights[group] += weight
        self.label_weights += other.label_weights.to(self.label_weights)
        self.signed_gaps += other.signed_gaps.to(self.signed_gaps)

    def fade(self, factor: float) -> None:
        for moments in self._moments:
            moments.fade(factor)
        for group in self.squared_weights:
            self.squared_weights[group] *= factor**2
        self.label_weights *= factor
        self.signed_gaps *= factor

    def truth_gap(self) -> Tensor:
        """Δ, the mean true centroid minus the mean false one. Zero if nothing is labelled."""
        return self.signed_gaps / self.label_weights.sum().clamp_min(torch.finfo(torch.float64).tiny)

    def objective(self, variance: float, invariance: float, covariance: float, supervision: float) -> Tensor:
        """A = αV − βI − γC + σS, before erasure."""
        k = self.templates
        unit = 1 / (2 * k * self.freedom)  # V = (common + contrast) · unit, and C = (common − contrast) · unit
        matrix = zero_matrix(len(self.signed_gaps), self.signed_gaps.device)
        if variance != -covariance:
            matrix.add_(self.contrast.scatter, alpha=(variance + covariance) * unit)
        if variance != covariance:
            matrix.add_(self.common.scatter, alpha=(variance - covariance) * unit)
        if invariance and self.paraphrase is not None:
            share = -invariance / (2 * (k - 1))
            # The templates' own offsets are part of the spread across templates, so add the means back.
            means = self._by_share(self._means(self.paraphrase)).flatten(0, 1)
            matrix.add_(self.paraphrase.scatter, alpha=share / self.weight).addmm_(means.T, means, alpha=share)
        gap = self.truth_gap()
        return matrix.addr_(gap, gap, alpha=supervision / 2) if supervision else matrix

    def within_classes(self) -> Tensor:
        """(V + C) / 2. A pair's mean is neither true nor false, so its covariance needs no labels."""
        return self.objective(0.5, 0, -0.5, 0)

    def eraser(self, erase: Collection[str]) -> Eraser:
        """Of the groups, and within each group of the concepts in `erase`."""
        cells = 2 * self.templates
        means = torch.cat([self._means(moments) for moments in self._moments], dim=1) / cells**0.5
        mean = self._shares() @ means[:, 0]
        means[:, 0] -= mean
        offsets = self._by_share(means)
        groups, choice, paraphrases = offsets.tensor_split((1, 2), dim=1)
        parts = [groups, *[choice] * ("choice" in erase)]
        if "template" in erase:
            parts.append(paraphrases if "choice" in erase else paraphrases[:, ::2] + paraphrases[:, 1::2])
        concept, offsets = torch.cat(parts, dim=1).flatten(0, 1), offsets.flatten(0, 1)
        if not concept.any():
            return Eraser.identity(mean)
        total = zero_matrix(len(mean), mean.device).addmm_(offsets.T, offsets)
        for moments in self._moments:
            total.add_(moments.scatter, alpha=1 / (cells * self.weight))
        return Eraser.fit_(mean, shrink_(total, cells * self.effective_examples), concept.T)

    def _means(self, moments: Moments) -> Tensor:
        """[groups, rows, size]"""
        return torch.stack(list(moments.means.values()))

    def _shares(self) -> Tensor:
        return self.signed_gaps.new_tensor(list(self.common.weights.values())) / self.weight

    def _by_share(self, means: Tensor) -> Tensor:
        """Scaled so that their products sum to a mean over the examples."""
        return means * self._shares().sqrt()[:, None, None]


def _basis(templates: int) -> Tensor:
    """Rows: common, contrast, then paraphrase. Columns: (template, choice)."""
    across = torch.from_numpy(scipy.linalg.helmert(templates, full=True))  # the mean, then k − 1 orthonormal contrasts
    choices = torch.tensor([[1.0, 1.0], [-1.0, 1.0]], dtype=torch.float64) / 2**0.5
    return torch.cat([torch.kron(across[:1], choices), torch.kron(across[1:], torch.eye(2, dtype=torch.float64))])
