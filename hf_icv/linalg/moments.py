"""Streaming weighted means and scatter, accurate when the mean dwarfs the spread."""

import torch
from torch import Tensor

_PANEL = 512


class Moments:
    """The mean of each of several groups, and their pooled scatter about those means, in float64.

    Batches are centred before they are multiplied, and combined by Chan's formula, so that nothing is
    computed as a difference of two large numbers.
    """

    def __init__(self, groups: int, size: int, device: torch.device) -> None:
        self.weight = 0.0
        self.mean = torch.zeros(groups, size, dtype=torch.float64, device=device)
        self.scatter = torch.zeros(size, size, dtype=torch.float64, device=device)

    def update(self, x: Tensor, weights: Tensor) -> None:
        """Add `x` of shape [examples, groups, size], with one weight an example."""
        weight = float(weights.sum())
        mean = torch.einsum("n,ngd->gd", weights, x) / weight
        centred = (x - mean).mul_(weights.sqrt()[:, None, None])
        _add_gram(self.scatter, torch.cat([centred.flatten(0, 1), self._move_mean(mean, weight)]))

    def merge(self, other: "Moments") -> None:
        between = self._move_mean(other.mean.to(self.mean), other.weight)
        self.scatter += other.scatter.to(self.scatter)
        _add_gram(self.scatter, between)

    def fade(self, factor: float) -> None:
        if factor != 1:
            self.weight *= factor
            self.scatter *= factor

    def _move_mean(self, mean: Tensor, weight: float) -> Tensor:
        """Take in another mean, and return rows whose Gram matrix is the scatter between the two."""
        gap, share = mean - self.mean, weight / (self.weight + weight)
        between: Tensor = gap * (self.weight * share) ** 0.5
        self.mean += share * gap
        self.weight += weight
        return between


def _add_gram(total: Tensor, rows: Tensor) -> None:
    """total += rowsᵀ rows. Torch has no symmetric product, so compute the upper panels and mirror them."""
    for start in range(0, len(total), _PANEL):
        stop = start + _PANEL
        total[start:stop, start:].addmm_(rows[:, start:stop].T, rows[:, start:])
        total[stop:, start:stop] = total[start:stop, stop:].T
