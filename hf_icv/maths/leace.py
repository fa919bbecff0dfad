"""Least-squares concept erasure (LEACE; Belrose et al., 2023)."""

from dataclasses import dataclass

import torch
from torch import Tensor

_NEGLIGIBLE = 1e-5  # in standard deviations: a difference between concept means that is only rounding


@dataclass(frozen=True)
class Eraser:
    """Call it on hidden states to erase concepts from them.

    It maps x to `mean` + P(x − `mean`), where P = Id − `left` · `right`ᵀ is an oblique projection.
    """

    mean: Tensor  # [size]
    left: Tensor  # [size, rank]
    right: Tensor  # [size, rank]

    @classmethod
    def identity(cls, mean: Tensor) -> "Eraser":
        nothing = mean.new_zeros(len(mean), 0)
        return cls(mean, nothing, nothing)

    @classmethod
    def fit_(cls, mean: Tensor, covariance: Tensor, concept: Tensor) -> "Eraser":
        """`concept` is [size, m], and spans the differences between the means of the concept's classes.

        `covariance` is overwritten by its Cholesky factor, which saves a copy of it.
        """
        factor = torch.linalg.cholesky(covariance.T, out=covariance.T)
        solved = torch.cholesky_solve(concept, factor)
        sizes, axes = torch.linalg.eigh(concept.T @ solved)
        real = sizes > _NEGLIGIBLE**2
        whiten = axes[:, real] / sizes[real].sqrt()
        return cls(mean, concept @ whiten, solved @ whiten)

    def __call__(self, x: Tensor) -> Tensor:
        return x - (x - self.mean) @ self.right @ self.left.T

    def project(self, columns: Tensor) -> Tensor:
        """Multiply the columns by P."""
        return columns - self.left @ (self.right.T @ columns)

    def pull_back(self, columns: Tensor) -> Tensor:
        """Multiply the columns by Pᵀ. This turns a direction for erased hidden states into one for raw ones."""
        return columns - self.right @ (self.left.T @ columns)


def shrink_(covariance: Tensor, samples: float) -> Tensor:
    """Bodnar, Gupta and Parolya's optimal linear shrinkage towards a multiple of the identity, in place.

    It keeps the covariance invertible when there are fewer samples than dimensions.
    """
    trace, size = float(covariance.trace()), len(covariance)
    anisotropy = float(torch.linalg.vector_norm(covariance)) ** 2 - trace**2 / size
    towards_identity = min(1.0, trace**2 / samples / anisotropy) if anisotropy > 0 else 1.0
    covariance *= 1 - towards_identity
    covariance.diagonal().add_(towards_identity * trace / size)
    return covariance
