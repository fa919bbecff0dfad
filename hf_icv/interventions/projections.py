"""The rules that take away from an activation h what lies along a direction u = unit(v)."""

from typing import Any, Self

import torch
from torch import Tensor

from hf_icv.interventions.base import Terms, VectorIntervention, dot, length_of, unit_of, widened

_SAME_DIRECTION = 1e-4  # what is left of a unit vector below this is rounding


class Remove(VectorIntervention):
    """h − λ ⟨h, u⟩ u. Several at λ = 1 remove the span of their directions."""

    takes_away = True

    @staticmethod
    def edit(hidden: Tensor, terms: Terms) -> Tensor:
        hidden, removed = widened(hidden), list[tuple[Tensor, Tensor]]()
        for weight, direction in terms:
            unit = unit_of(direction)
            # It first loses what the earlier terms took out (Gram–Schmidt), or it would put some of that back.
            for share, earlier in removed:
                unit = unit - share * dot(unit, earlier) * earlier
            if removed:
                unit = unit_of(unit) * (length_of(unit) > _SAME_DIRECTION)
            hidden = hidden - weight * dot(hidden, unit) * unit
            removed.append((weight.clamp(0, 1), unit))
        return hidden

    def sparing(self, activations: Tensor) -> Self:
        """With each direction at right angles to some `activations` [count, layers, hidden], which it then spares."""
        basis = torch.linalg.qr(activations.double().permute(1, 2, 0)).Q

        def turned(directions: Tensor) -> Tensor:
            columns = directions.detach().to(basis)[..., None]
            return (columns - basis @ (basis.mT @ columns))[..., 0].float()  # type: ignore[no-any-return]

        return self.map(turned)


class Cap(VectorIntervention):
    """h − λ max(⟨h, u⟩ − τ, 0) u, for one adapter after another. τ is the config's ceiling for the block."""

    takes_away = True

    def term(self, layer: int, weight: Tensor, ceiling: float | None) -> tuple[Any, ...]:
        if ceiling is None:
            raise ValueError("rule='cap' needs ceilings. Call calibrate, or set the config's ceilings={block: τ}.")
        return *super().term(layer, weight, ceiling), ceiling

    @staticmethod
    def edit(hidden: Tensor, terms: Terms) -> Tensor:
        hidden = widened(hidden)
        for weight, direction, ceiling in terms:
            unit = unit_of(direction)
            hidden = hidden - weight * torch.relu(dot(hidden, unit) - ceiling) * unit
        return hidden
