"""Bootstrap intervals for AUROCs, for their means and for their differences, all on the same resamples."""

import torch
from torch import Tensor

_RESAMPLES = 2000


def wins(scores: Tensor, labels: Tensor) -> Tensor:
    """[positives, negatives]: how often the positive outscores the negative, over the rows of `scores`.

    Its mean is the rows' mean AUROC. That is linear in it, so such matrices can be averaged and subtracted.
    """
    rows = scores.reshape(-1, len(labels))
    total = sum(((row[labels == 1, None] - row[labels == 0]).sign() for row in rows), torch.zeros(()))
    return (total.float() / len(rows) + 1) / 2


def mean_with_interval(matrix: Tensor, seed: int) -> tuple[float, float, float]:
    """The mean of a matrix from `wins`, and its 95% percentile interval with each class resampled apart."""
    generator = torch.Generator().manual_seed(seed)

    def shares(count: int) -> Tensor:
        drawn = torch.randint(count, (_RESAMPLES, count), generator=generator)
        return torch.zeros(drawn.shape).scatter_add_(1, drawn, torch.full(drawn.shape, 1 / count))

    resampled = (shares(matrix.shape[0]) @ matrix * shares(matrix.shape[1])).sum(dim=1)
    low, high = resampled.quantile(torch.tensor([0.025, 0.975])).tolist()
    return float(matrix.mean()), low, high
