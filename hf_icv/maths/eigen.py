"""Leading singular vectors and eigenvectors."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

_DENSE_UP_TO = 32  # Lanczos needs room for its basis, and saves nothing on a matrix this small
_MAX_RESTARTS = 50
_GRAM_UP_TO = 1024  # beyond this many rows, Lanczos keeps the time linear in them


def top_eigenvector(multiply: Callable[[Tensor], Tensor], size: int, tolerance: float = 1e-10) -> Tensor:
    """The unit eigenvector of the algebraically largest eigenvalue of a symmetric matrix A.

    `multiply` maps a float64 [size, m] tensor X to AX, so that A need not be formed.
    """
    from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh

    if size > _DENSE_UP_TO:
        operator = LinearOperator(
            (size, size), lambda x: multiply(torch.tensor(x).view(size, 1)).numpy(), dtype="float64"
        )
        start = torch.randn(size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        try:
            _, vectors = eigsh(operator, k=1, which="LA", v0=start.numpy(), maxiter=_MAX_RESTARTS, tol=tolerance)
            return torch.tensor(vectors[:, 0])
        except ArpackError:  # nearly tied eigenvalues can stall it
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
