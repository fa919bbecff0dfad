"""The rule whose shift depends on the activation, so that it can change a reply's prose and leave its code alone."""

from collections.abc import Mapping
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import linear, normalize

from hf_icv.interventions.base import Terms, VectorIntervention, widened


class LowRank(VectorIntervention):
    """h + λ (v + o + Wᵀ tanh(R unit(h) + t)), with `offsets` o, `writes` W, `reads` R and `thresholds` t.

    It is a low-rank edit as in ReFT (Wu et al., 2024), but bounded, so that no activation gets a huge shift. The
    `directions` v are a constant vector that also works alone, for exports and for the other rules.
    """

    shapes: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "directions": ("hidden",),
        "offsets": ("hidden",),
        "reads": ("rank", "hidden"),
        "thresholds": ("rank",),
        "writes": ("rank", "hidden"),
    }
    # Further training moves the vector alone, so that an export has all of it.
    frozen = ("offsets", "reads", "thresholds", "writes")

    @staticmethod
    def edit(hidden: Tensor, terms: Terms) -> Tensor:
        unit = normalize(widened(hidden), dim=-1)
        for weight, *tensors in terms:
            direction, offset, reads, thresholds, writes = (tensor.to(unit.dtype) for tensor in tensors)
            shift = linear(linear(unit, reads, thresholds).tanh(), writes.T, direction + offset)
            hidden = torch.addcmul(hidden, weight, shift)
        return hidden

    def around(self, directions: Tensor) -> Self:
        """The same edit, with other `directions`."""
        offsets = self.tensors["directions"] + self.tensors["offsets"] - directions
        return type(self)(self.layers, **self.tensors | {"directions": directions, "offsets": offsets})
