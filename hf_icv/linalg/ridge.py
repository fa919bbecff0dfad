"""Linear fits that are held back by a penalty, for fewer rows than dimensions as well as for more."""

import torch
from torch import Tensor

_LEAST_SPREAD = 0.01  # of the mean spread, so that rounding in a constant coordinate is not blown up


def spread_of(rows: Tensor) -> Tensor:
    """Each coordinate's standard deviation, kept away from zero."""
    spread = rows.std(dim=0)
    return spread.clamp_min(max(_LEAST_SPREAD * float(spread.mean()), 1e-6 * float(rows.abs().max()), 1e-12))


def fit_ridge(rows: Tensor, targets: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """The weights for centred `rows` [n, d] and `targets` [n], and each row's prediction by a fit without it."""
    solved = _solve(rows, rows.T, penalty)
    weights, leverage = solved @ targets, torch.einsum("nd,dn->n", rows, solved) + 1 / len(rows)
    return weights, targets - (targets - rows @ weights) / (1 - leverage)


def discriminant(gap: Tensor, rows: Tensor, shrinkage: float) -> Tensor:
    """The unit vector along (Σ + shrinkage · mean variance · Id)⁻¹ gap, where Σ is the covariance of `rows` [n, d]."""
    rows = rows - rows.mean(dim=0)
    penalty = max(shrinkage * float(rows.square().sum()) / rows.shape[1], 1e-12)
    return torch.nn.functional.normalize(_solve(rows, gap[:, None], penalty)[:, 0], dim=0)


def _solve(rows: Tensor, columns: Tensor, penalty: float) -> Tensor:
    """(XᵀX + penalty · Id)⁻¹ columns, through the smaller of XᵀX and XXᵀ."""
    few = len(rows) < rows.shape[1]
    gram = rows @ rows.T if few else rows.T @ rows
    gram.diagonal().add_(penalty)
    factor = torch.linalg.cholesky(gram)
    if not few:
        return torch.cholesky_solve(columns, factor)
    return (columns - rows.T @ torch.cholesky_solve(rows @ columns, factor)) / penalty
