"""How well scores tell two classes apart, and how sure one can be of that."""

import math
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

_Z_95 = 1.959964
_PERMUTATIONS = 1999
_CALIBRATION_BINS = 10
_CONFIDENCE = 0.8
_RESAMPLES = 2000


def auroc(scores: Tensor, labels: Tensor) -> Tensor:
    """AUROC along the last dimension, with ties counted as half. The other dimensions broadcast."""
    labels = labels.double()
    positives, negatives = labels.sum(dim=-1), (1 - labels).sum(dim=-1)
    rank_sum = torch.einsum("...n,...n->...", _ranks(scores), labels)
    return (rank_sum - positives * (positives + 1) / 2) / (positives * negatives)


def auroc_interval(value: float, positives: int, negatives: int) -> tuple[float, float]:
    """Newcombe's 95% score interval, which unlike a bootstrap keeps its width when the AUROC is 1."""
    size = (positives + negatives) / 2 - 1
    theta = torch.linspace(0, 1, 10_001, dtype=torch.float64)
    spread = 1 + size * (1 - theta) / (2 - theta) + size * theta / (1 + theta)
    variance = theta * (1 - theta) * spread / (positives * negatives)
    plausible = [value, *theta[(theta - value) ** 2 <= _Z_95**2 * variance].tolist()]
    return min(plausible), max(plausible)


def best_of_p_value(scores: Tensor, labels: Tensor) -> float:
    """How often shuffled labels give some row of `scores` an AUROC as high as the best row has.

    Shuffling once for all rows allows for picking the best, and for rows that resemble each other.
    """
    order = torch.rand(_PERMUTATIONS, len(labels), generator=torch.Generator().manual_seed(0)).argsort(dim=1)
    by_chance = auroc(scores[:, None], labels[order][None]).amax(dim=0)
    return (1 + int((by_chance >= auroc(scores, labels).max()).sum())) / (1 + _PERMUTATIONS)


def fewest_for_rate(rate: float) -> int:
    """How many scores it takes for a new one to pass their highest with no more than this probability."""
    return math.ceil(round(1 / rate, 9)) - 1


def rarely_passed(scores: Tensor, rate: float) -> float:
    """The lowest of the `scores` that at most `rate` of new ones pass, four times in five, or else the highest.

    It is a distribution-free tolerance limit. The plain quantile would be over the rate about half of the time.
    """
    passing = max(int(scipy.stats.binom.ppf(1 - _CONFIDENCE, len(scores), rate)) - 1, 0)
    return float(scores.sort(descending=True).values[passing])


def found_at(positives: Tensor, negatives: Tensor, rate: float) -> float:
    """The share of positives above the lowest cutoff that at most `rate` of these negatives exceed."""
    cutoff = negatives.sort(descending=True).values[math.floor(round(rate * len(negatives), 9))]
    return float((positives > cutoff).double().mean())


def calibration_error(probabilities: Tensor, labels: Tensor) -> float:
    """The gap between mean probability and share of positives in ten equal-width bins, weighted by count."""
    bins = (probabilities * _CALIBRATION_BINS).long().clamp_max(_CALIBRATION_BINS - 1)
    gaps = torch.bincount(bins, weights=probabilities.double() - labels)
    return float(gaps.abs().sum()) / len(labels)


def _ranks(scores: Tensor) -> Tensor:
    scores = scores.contiguous()
    ordered = scores.sort(dim=-1).values
    return (torch.searchsorted(ordered, scores) + torch.searchsorted(ordered, scores, right=True) + 1).double() / 2


def wins(scores: Tensor, labels: Tensor) -> Tensor:
    """[positives, negatives]: how often the positive outscores the negative, over the rows of `scores`.

    Its mean is the rows' mean AUROC. That is linear in it, so such matrices can be averaged and subtracted.
    """
    rows = scores.reshape(-1, len(labels))
    total = sum(((row[labels == 1, None] - row[labels == 0]).sign() for row in rows), torch.zeros(()))
    return (total.float() / len(rows) + 1) / 2


def mean_with_interval(matrix: Tensor, seed: int) -> tuple[float, float, float]:
    """The mean of a matrix from `wins`, and its 95% percentile interval with each class resampled apart."""

    def shares(drawn: Any, count: int) -> Tensor:
        indices = torch.as_tensor(drawn)
        each = torch.full(indices.shape, 1 / indices.shape[-1])
        return torch.zeros(*indices.shape[:-1], count).scatter_add(-1, indices, each)

    def mean(rows: Any, columns: Any, axis: int) -> Any:
        return (shares(rows, matrix.shape[0]) @ matrix * shares(columns, matrix.shape[1])).sum(dim=axis).numpy()

    samples = [np.arange(max(count, 2)) % count for count in matrix.shape]  # SciPy refuses a sample of one
    result = scipy.stats.bootstrap(samples, mean, n_resamples=_RESAMPLES, method="percentile", rng=seed)
    low, high = result.confidence_interval
    return float(matrix.mean()), float(low), float(high)
