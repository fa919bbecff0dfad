"""The rule whose shift depends on the activation, so that it can change a reply's prose and leave its code alone."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import linear, normalize

from hf_icv.interventions.base import Terms, VectorIntervention, widened


class LowRank(VectorIntervention):
    """h + λ (o + Wᵀ tanh(R unit(h) + t)), with `offsets` o, `writes` W, `reads` R and `thresholds` t.

    It is a low-rank edit as in ReFT (Wu et al., 2024), but bounded, so that no activation gets a huge shift. The
    `directions` take no part. They are a constant vector that was trained for the same style, for exports and for
    the other rules.
    """

    shapes: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "directions": ("hidden",),
        "offsets": ("hidden",),
        "reads": ("rank", "hidden"),
        "thresholds": ("rank",),
        "writes": ("rank", "hidden"),
    }
    spare = ("directions",)

    @staticmethod
    def edit(hidden: Tensor, terms: Terms) -> Tensor:
        unit = normalize(widened(hidden), dim=-1)
        for weight, _, *tensors in terms:
            offset, reads, thresholds, writes = (tensor.to(unit.dtype) for tensor in tensors)
            shift = linear(linear(unit, reads, thresholds).tanh(), writes.T, offset)
            hidden = torch.addcmul(hidden, weight, shift)
        return hidden
