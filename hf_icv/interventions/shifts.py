"""The rules that move an activation h by a shift s = Σ λ v, summed over the adapters."""

import torch
from torch import Tensor

from hf_icv.interventions.base import TINY, Terms, VectorIntervention, dot, length_of, unit_of, widened
from hf_icv.interventions.vector import SteeringVector


class Add(VectorIntervention):
    """h + s"""

    uses_length = True

    @staticmethod
    def edit(hidden: Tensor, terms: Terms) -> Tensor:
        for weight, direction in terms:
            hidden = torch.addcmul(hidden, weight, direction)
        return hidden

    @classmethod
    def overwrite(cls, hidden: Tensor, terms: Terms) -> Tensor:
        *first, (weight, direction) = terms
        return torch.addcmul(cls.edit(hidden, first), weight, direction, out=hidden)

    def constant_shift(self) -> SteeringVector:
        return self.vector


class KeepNorm(VectorIntervention):
    """(h + s) · ‖h‖ / ‖h + s‖"""

    uses_length = True

    @staticmethod
    def edit(hidden: Tensor, terms: Terms) -> Tensor:
        return torch.mul(*_rescaling(hidden, terms))

    @classmethod
    def overwrite(cls, hidden: Tensor, terms: Terms) -> Tensor:
        return torch.mul(*_rescaling(hidden, terms), out=hidden)


class TurnMlp(VectorIntervention):
    """For the MLP's output m: ‖m‖ · unit(unit(m) + Σ λ (1 + max(0, −cos(m, v))) unit(v)).

    A negative λ means |λ| with −v.
    """

    part = "mlp"

    @staticmethod
    def edit(hidden: Tensor, terms: Terms) -> Tensor:
        wide = widened(hidden)
        length, scaled = length_of(wide), []
        for weight, direction in terms:
            unit = unit_of(direction)
            # The formula times ‖m‖, which turns the cosine into a dot product and the rest into `KeepNorm`.
            against = torch.relu(-weight.sign() * dot(wide, unit))
            scaled.append((weight * (length + against), unit))
        return KeepNorm.edit(hidden, scaled)


def _rescaling(hidden: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
    """h + s, and the factor that brings it back to the length of h."""
    shifted = Add.edit(hidden, terms)
    length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=shifted.dtype)
    return shifted, length / length_of(shifted).clamp_min(TINY)
