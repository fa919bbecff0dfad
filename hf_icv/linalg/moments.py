"""Streaming weighted means and scatter, accurate when the mean dwarfs the spread."""

import numpy as np
import torch
from torch import Tensor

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
