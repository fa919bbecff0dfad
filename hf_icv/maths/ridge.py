"""Linear fits that are held back by a penalty, for fewer rows than dimensions as well as for more."""

import torch
from torch import Tensor

_LEAST_SPREAD = 0.01  # of the mean spread, so that rounding in a constant coordinate is not blown up


def spread_of(rows: Tensor) -> Tensor:
    """Each coordinate's standard deviation, kept away from zero."""
    spread = rows.std(dim=0)
    return spread.clamp_min(torch.maximum(_LEAST_SPREAD * spread.mean(), 1e-6 * rows.abs().max()).clamp_min(1e-12))


def fit_ridge(rows: Tensor, targets: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """The weights for centred `rows` [n, d] and `targets` [n], and each row's prediction by a fit without it."""
    solved = _solve(rows, rows.T, penalty)
    weights, leverage = solved @ targets, torch.einsum("nd,dn->n", rows, solved) + 1 / len(rows)
    return weights, targets - (targets - rows @ weights) / (1 - leverage)


def discriminant(gap: Tensor, rows: Tensor, shrinkage: float) -> Tensor:
    """The unit vector along (Σ + shrinkage · mean variance · Id)⁻¹ gap, where Σ is the covariance of `rows` [n, d]."""
    rows = rows - rows.mean(dim=0)
    penalty = (shrinkage * rows.square().sum() / rows.shape[1]).clamp_min(1e-12)
    return torch.nn.functional.normalize(_solve(rows, gap[:, None], penalty)[:, 0], dim=0)


def constant_reader(rows: Tensor, shrinkage: float = 0.01) -> Tensor:
    """The a [d] for which a · x is nearest to 1 on `rows` [n, d]."""
    # A few tokens are a thousand times as long as the rest, so the typical size sets each coordinate's penalty.
    scale = rows.abs().mean(dim=0).double()
    scale = scale.clamp_min(_LEAST_SPREAD * scale.median() + 1e-12)
    rows = rows / scale
    if len(rows) >= rows.shape[1]:
        return _solve(rows, rows.sum(dim=0)[:, None], shrinkage * len(rows))[:, 0] / scale
    return rows.T @ _solve(rows.T, rows.new_ones(len(rows), 1), shrinkage * len(rows))[:, 0] / scale


def _solve(rows: Tensor, columns: Tensor, penalty: float | Tensor) -> Tensor:
    """(XᵀX + penalty · Id)⁻¹ columns, through the smaller of XᵀX and XXᵀ."""
    few = len(rows) < rows.shape[1]
    gram = rows @ rows.T if few else rows.T @ rows
    gram.diagonal().add_(penalty)
    factor = torch.linalg.cholesky_ex(gram).L  # which does not wait to see that the penalty made it definite
    if not few:
        return torch.cholesky_solve(columns, factor)
    return (columns - rows.T @ torch.cholesky_solve(rows @ columns, factor)) / penalty
