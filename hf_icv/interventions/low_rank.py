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
    `directions` v are a constant vector that also works alone, for exports and for the other rules. Where λ < 0,
    the `negative_` tensors replace o and W: a mirror image would also reverse what keeps the text from looping.
    """

    shapes: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "directions": ("hidden",),
        "offsets": ("hidden",),
        "reads": ("rank", "hidden"),
        "thresholds": ("rank",),
        "writes": ("rank", "hidden"),
        "negative_offsets": ("hidden",),
        "negative_writes": ("rank", "hidden"),
    }
    # Further training moves the vector alone, so that an export has all of it.
    frozen = ("offsets", "reads", "thresholds", "writes", "negative_offsets", "negative_writes")

    @staticmethod
    def edit(hidden: Tensor, terms: Terms) -> Tensor:
        unit = normalize(widened(hidden), dim=-1)
        for weight, *tensors in terms:
            direction, offset, reads, thresholds, writes, *negative = (tensor.to(unit.dtype) for tensor in tensors)
            features = linear(unit, reads, thresholds).tanh()
            up, down = (linear(features, w.T, direction + o) for o, w in ((offset, writes), negative))
            hidden = torch.addcmul(hidden, weight, torch.where(weight < 0, down, up))
        return hidden

    def around(self, directions: Tensor) -> Self:
        """The same edit, with other `directions`."""
        moved = directions - self.tensors["directions"]
        offsets = {name: self.tensors[name] - moved for name in ("offsets", "negative_offsets")}
        return type(self)(self.layers, **self.tensors | offsets | {"directions": directions})
