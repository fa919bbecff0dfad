"""Solve for a leading eigenvector, for a penalised linear fit, or for where an expensive function reaches a target."""

import math
from collections.abc import Callable, Iterator, Sequence

import scipy
import torch
from torch import Tensor

_DENSE_UP_TO = 32  # Lanczos needs room for its basis, and saves nothing on a matrix this small
_MAX_RESTARTS = 50
_GRAM_UP_TO = 1024  # beyond this many rows, Lanczos keeps the time linear in them
_LEAST_SPREAD = 0.01  # of the mean spread, so that rounding in a constant coordinate is not blown up
_MAX_EVALUATIONS = 40
_MAX_JUMP = math.log(16)


def top_eigenvector(multiply: Callable[[Tensor], Tensor], size: int, tolerance: float = 1e-10) -> Tensor:
    """The unit eigenvector of the algebraically largest eigenvalue of a symmetric matrix A.

    `multiply` maps a float64 [size, m] tensor X to AX, so that A need not be formed.
    """
    if size > _DENSE_UP_TO:
        linalg = scipy.sparse.linalg
        operator = linalg.LinearOperator(
            (size, size), lambda x: multiply(torch.tensor(x).view(size, 1)).numpy(), dtype="float64"
        )
        start = torch.randn(size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        try:
            _, vectors = linalg.eigsh(operator, k=1, which="LA", v0=start.numpy(), maxiter=_MAX_RESTARTS, tol=tolerance)
            return torch.tensor(vectors[:, 0])
        except linalg.ArpackError:  # nearly tied eigenvalues can stall it
            pass
    matrix = multiply(torch.eye(size, dtype=torch.float64))
    top: Tensor = torch.linalg.eigh((matrix + matrix.T) / 2).eigenvectors[:, -1]
    return top


def principal_shift(parts: Sequence[Tensor]) -> Tensor:
    """The top right singular vector u of D, times the mean of Du, as one row for each of the `parts`.

    D is the parts side by side, each with a row an example. Only one is needed at a time. The rows are not
    centred, because the shift that they share is the signal. The mean gives u its sign and the rows' own units.
    """

    def matrices() -> Iterator[Tensor]:
        return (part.flatten(1) for part in parts)

    def multiply(x: Tensor) -> Tensor:
        return sum(((part @ (part.T @ x.to(part))).double() for part in matrices()), torch.zeros(())).cpu()

    count = len(parts[0])
    if count <= _GRAM_UP_TO:
        gram = sum((part @ part.T for part in map(Tensor.double, matrices())), torch.zeros(()))
        left = torch.linalg.eigh(gram).eigenvectors[:, -1]
    else:
        left = top_eigenvector(multiply, count, tolerance=1e-6)  # the products are float32
    # With D = s·left·uᵀ + …, Dᵀleft is s·u and Du is s·left, so u·mean(Du) is Dᵀleft·mean(left).
    return torch.stack([(left * left.mean()).to(part) @ part for part in matrices()])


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


def solve_increasing(
    function: Callable[[float], float], target: float, *, start: float, tolerance: float = 0.02
) -> float | None:
    """An x > 0 with `function(x)` within `tolerance` of `target`, or `None` if it is never reached.

    Steps are secants in log-log space, which are exact for any power law, and stay inside the bracket once
    there is one. SciPy's solvers need the bracket up front and stop on x, which costs more evaluations.
    """
    below, above = -math.inf, math.inf
    x, slope = math.log(start), 2.0
    previous: tuple[float, float] | None = None
    for _ in range(_MAX_EVALUATIONS):
        value = function(math.exp(x))
        if abs(value - target) <= tolerance * target:
            return math.exp(x)
        miss = math.log(max(value, 1e-30) / target) if math.isfinite(value) else 100.0
        below, above = (x, above) if miss < 0 else (below, x)
        if above - below < 1e-3:  # a jump across the target, as rounding in half precision makes
            return math.exp(below)
        if previous is not None:
            slope = max((miss - previous[1]) / (x - previous[0]), 0.1)
        previous = x, miss
        x += max(-_MAX_JUMP, min(_MAX_JUMP, -miss / slope))
        if not below < x < above:
            x = (below + above) / 2
        if abs(x - math.log(start)) > 6 * _MAX_JUMP:
            break
    return None
