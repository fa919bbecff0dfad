"""Streaming means and scatter, and those of contrast pairs, from which every VINC-S term and the erasure follow."""

from collections.abc import Collection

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
    """The mean of each of several groups, and their pooled scatter about those means, in float64.

    Batches are centred before they are multiplied, and combined by Chan's formula, so that nothing is
    computed as a difference of two large numbers.
    """

    def __init__(self, groups: int, size: int, device: torch.device) -> None:
        self.weight = 0.0
        self.mean = torch.zeros(groups, size, dtype=torch.float64, device=device)
        self.scatter = zero_matrix(size, device)

    def update_(self, x: Tensor, weights: Tensor, origin: Tensor) -> None:
        """Add `origin` [groups, size] + `x` [groups, examples, size], with one weight an example. It overwrites `x`.

        Products are taken in the dtype of `x`. With the origin near the mean, float32 loses next to nothing.
        """
        weight = float(weights.sum())
        mean = (weights / weight).to(x) @ x
        _add_gram(self.scatter, x.sub_(mean[:, None]).mul_(weights.sqrt().to(x)[:, None]).flatten(0, 1))
        self._take_mean(origin + mean, weight)

    def merge(self, other: "Moments") -> None:
        self.scatter += other.scatter.to(self.scatter)
        self._take_mean(other.mean.to(self.mean), other.weight)

    def fade(self, factor: float) -> None:
        """Scale the weight of all that has been seen."""
        if factor != 1:
            self.weight *= factor
            self.scatter *= factor

    def _take_mean(self, mean: Tensor, weight: float) -> None:
        """Take in another mean, and the scatter between the two."""
        gap, share = mean - self.mean, weight / (self.weight + weight)
        if self.weight:
            self.scatter.addmm_(gap.T, gap, alpha=self.weight * share)
        self.mean += share * gap
        self.weight += weight


def _add_gram(total: Tensor, rows: Tensor) -> None:
    """total += rowsᵀ rows. Torch has no symmetric product, so compute the upper panels and mirror them."""
    for start in range(0, len(total), _PANEL):
        stop = start + _PANEL
        total[start:stop, start:] += rows[:, start:stop].T @ rows[:, start:]
        total[stop:, start:stop] = total[start:stop, stop:].T


class ContrastStatistics:
    """Streaming statistics of x[example, template, choice], in three d×d matrices.

    An orthonormal change of basis turns each example's 2k rows into a *common* row ∝ x̄₊ + x̄₋, a *contrast*
    row ∝ x̄₊ − x̄₋, and k − 1 *paraphrase* rows for each choice. The first two give V and C, the last I, and
    all three together the total covariance.
    """

    def __init__(self, templates: int, size: int, device: torch.device) -> None:
        self.templates = templates
        self.common = Moments(1, size, device)
        self.contrast = Moments(1, size, device)
        self.paraphrase = Moments(2 * (templates - 1), size, device) if templates > 1 else None
        self.squared_weight = 0.0
        self.label_weights = torch.zeros(2, dtype=torch.float64, device=device)
        self.signed_gaps = torch.zeros(size, dtype=torch.float64, device=device)  # Σ weight · (true − false)

    @property
    def _moments(self) -> list[Moments]:
        return [moments for moments in (self.common, self.contrast, self.paraphrase) if moments is not None]

    @property
    def effective_examples(self) -> float:
        """Kish's count: how many equally weighted examples would be worth as much."""
        return self.common.weight**2 / self.squared_weight

    def update(self, x: Tensor, labels: Tensor, weights: Tensor) -> None:
        """Add `x` [examples, templates, 2, hidden], with a label and a weight for each example."""
        k = self.templates
        # Only on a CPU, where it halves the time: a GPU may be set to multiply float32 with fewer digits.
        precision = torch.float32 if x.dtype != torch.float64 and x.device.type == "cpu" else torch.float64
        basis, cells = _basis(k).to(x.device), x.flatten(1, 2).transpose(0, 1).to(precision)
        origin = cells.mean(dim=1)
        near_zero = torch.sub(cells, origin[:, None], out=cells.new_empty(cells.shape))
        rows, origin = torch.tensordot(basis.to(precision), near_zero, dims=1), basis @ origin.double()

        false, true = weights * (labels == 0), weights * (labels == 1)
        self.squared_weight += float(weights.square().sum())
        self.label_weights += torch.stack([false.sum(), true.sum()])
        self.signed_gaps += ((true - false) @ (origin[1] + rows[1])) * (2 / k) ** 0.5
        for moments, part in zip(self._moments, (slice(1), slice(1, 2), slice(2, None)), strict=False):
            moments.update_(rows[part], weights, origin[part])

    def merge(self, other: "ContrastStatistics") -> None:
        for mine, theirs in zip(self._moments, other._moments, strict=True):
            mine.merge(theirs)
        self.squared_weight += other.squared_weight
        self.label_weights += other.label_weights.to(self.label_weights)
        self.signed_gaps += other.signed_gaps.to(self.signed_gaps)

    def fade(self, factor: float) -> None:
        for moments in self._moments:
            moments.fade(factor)
        self.squared_weight *= factor**2
        self.label_weights *= factor
        self.signed_gaps *= factor

    def truth_gap(self) -> Tensor:
        """Δ, the mean true centroid minus the mean false one. Zero if nothing is labelled."""
        return self.signed_gaps / self.label_weights.sum().clamp_min(torch.finfo(torch.float64).tiny)

    def objective(self, variance: float, invariance: float, covariance: float, supervision: float) -> Tensor:
        """A = αV − βI − γC + σS, before erasure."""
        k, weight = self.templates, self.common.weight
        # V = (common + contrast) / 2k and C = (common − contrast) / 2k, with n − 1 generalised to weights.
        unit = 1 / (2 * k * (weight - self.squared_weight / weight))
        matrix = zero_matrix(len(self.signed_gaps), self.signed_gaps.device)
        matrix.add_(self.contrast.scatter, alpha=(variance + covariance) * unit)
        if variance != covariance:
            matrix.add_(self.common.scatter, alpha=(variance - covariance) * unit)
        if invariance and self.paraphrase is not None:
            share = -invariance / (2 * (k - 1))
            # The templates' own offsets are part of the spread across templates, so add the means back.
            matrix.add_(self.paraphrase.scatter, alpha=share / weight)
            matrix.addmm_(self.paraphrase.mean.T, self.paraphrase.mean, alpha=share)
        gap = self.truth_gap()
        return matrix.addr_(gap, gap, alpha=supervision / 2) if supervision else matrix

    def eraser(self, erase: Collection[str]) -> Eraser:
        cells = 2 * self.templates
        mean = self.common.mean[0] / cells**0.5
        offsets = torch.cat([moments.mean for moments in self._moments[1:]]) / cells**0.5
        choice, paraphrases = offsets[:1], offsets[1:]
        if "template" in erase:
            concept = offsets if "choice" in erase else paraphrases.view(-1, 2, len(mean)).sum(dim=1)
        else:
            concept = choice if "choice" in erase else choice[:0]
        if not concept.any():
            return Eraser.identity(mean)
        total = zero_matrix(len(mean), mean.device).addmm_(offsets.T, offsets)
        for moments in self._moments:
            total.add_(moments.scatter, alpha=1 / (cells * self.common.weight))
        return Eraser.fit_(mean, shrink_(total, cells * self.effective_examples), concept.T)


def _basis(templates: int) -> Tensor:
    """Rows: common, contrast, then paraphrase. Columns: (template, choice)."""
    across = torch.from_numpy(scipy.linalg.helmert(templates, full=True))  # the mean, then k − 1 orthonormal contrasts
    choices = torch.tensor([[1.0, 1.0], [-1.0, 1.0]], dtype=torch.float64) / 2**0.5
    return torch.cat([torch.kron(across[:1], choices), torch.kron(across[1:], torch.eye(2, dtype=torch.float64))])
