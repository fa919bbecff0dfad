"""The rules that combine an activation with weighted directions.

Each takes activations [..., hidden] and terms (λ [..., 1], direction [hidden]), works in at least float32,
and returns the activations' own dtype. Where every λ is 0, each returns the activation exactly.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor


class Term(NamedTuple):
    weight: Tensor
    direction: Tensor
    ceiling: float | None = None


Terms: TypeAlias = Sequence[Term]
Part: TypeAlias = Literal["block", "mlp"]
RuleName: TypeAlias = Literal["remove", "cap", "norm", "add", "mlp"]

_TINY = 1e-20  # keeps an all-zero activation, as padding can have, from becoming 0 / 0
_SAME_DIRECTION = 1e-4  # what is left of a unit vector below this is rounding


def add(hidden: Tensor, terms: Terms) -> Tensor:
    """h + s"""
    return _as(_shift(hidden, terms), hidden)


def keep_norm(hidden: Tensor, terms: Terms) -> Tensor:
    """(h + s) · ‖h‖ / ‖h + s‖"""
    return _as(torch.mul(*_rescaling(hidden, terms)), hidden)


def _add_over(hidden: Tensor, terms: Terms) -> Tensor:
    *first, (weight, direction, _) = terms
    return torch.addcmul(_shift(hidden, first), weight, direction, out=hidden)


def _keep_norm_over(hidden: Tensor, terms: Terms) -> Tensor:
    return torch.mul(*_rescaling(hidden, terms), out=hidden)


def _rescaling(hidden: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
    shifted = _shift(hidden, terms)
    length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=shifted.dtype)
    return shifted, length / _length(shifted).clamp_min(_TINY)


def turn(hidden: Tensor, terms: Terms) -> Tensor:
    """‖m‖ · unit(unit(m) + Σ λ (1 + max(0, −cos(m, v))) unit(v)), where a negative λ means |λ| with −v."""
    wide = _widen(hidden)
    length = _length(wide)
    scaled = []
    for weight, direction, _ in terms:
        unit = _unit(direction)
        # The formula times ‖m‖, which turns the cosine into a dot product and the rest into `keep_norm`.
        against = torch.relu(-weight.sign() * _along(wide, unit))
        scaled.append(Term(weight * (length + against), unit))
    return keep_norm(hidden, scaled)


def remove(hidden: Tensor, terms: Terms) -> Tensor:
    """h − λ ⟨h, u⟩ u with u = unit(v). Several at λ = 1 remove the span of their directions.

    Each direction first loses what the earlier terms took out (Gram–Schmidt), or it would put some of that back.
    """
    wide, removed = _widen(hidden), list[tuple[Tensor, Tensor]]()
    for weight, direction, _ in terms:
        unit = _unit(direction)
        for share, earlier in removed:
            unit = unit - share * _along(unit, earlier) * earlier
        if removed:
            unit = _unit(unit) * (_length(unit) > _SAME_DIRECTION)
        wide = wide - weight * _along(wide, unit) * unit
        removed.append((weight.clamp(0, 1), unit))
    return wide.to(hidden.dtype)


def cap(hidden: Tensor, terms: Terms) -> Tensor:
    """h − λ max(⟨h, u⟩ − τ, 0) u with u = unit(v), for one term after another."""
    wide = _widen(hidden)
    for weight, direction, ceiling in terms:
        unit = _unit(direction)
        wide = wide - weight * torch.relu(_along(wide, unit) - (ceiling or 0.0)) * unit
    return wide.to(hidden.dtype)


class Rule(NamedTuple):
    part: Part
    """The part of a block whose output it changes."""
    apply: Callable[[Tensor, Terms], Tensor]
    uses_length: bool = True
    """Whether a longer vector does more, so that adapters can be summed into one."""
    takes_away: bool = False
    """Whether λ = 1 is its whole effect, so that there is no dose to find."""
    overwrite: Callable[[Tensor, Terms], Tensor] | None = None
    """The same, written over the activations. In half precision that saves the kernel that would cast the result."""


# In the order in which they act where they meet.
RULES: dict[RuleName, Rule] = {
    "remove": Rule("block", remove, uses_length=False, takes_away=True),
    "cap": Rule("block", cap, uses_length=False, takes_away=True),
    "add": Rule("block", add, overwrite=_add_over),
    "norm": Rule("block", keep_norm, overwrite=_keep_norm_over),
    "mlp": Rule("mlp", turn, uses_length=False),
}


def _shift(hidden: Tensor, terms: Terms) -> Tensor:
    for weight, direction, _ in terms:
        hidden = torch.addcmul(hidden, weight, direction)
    return hidden


def _as(result: Tensor, hidden: Tensor) -> Tensor:
    return result if result.dtype == hidden.dtype else result.to(hidden.dtype)


def _widen(hidden: Tensor) -> Tensor:
    return hidden if hidden.dtype in (torch.float32, torch.float64) else hidden.float()


def _unit(direction: Tensor) -> Tensor:
    return direction / _length(direction).clamp_min(_TINY)


def _along(tensor: Tensor, unit: Tensor) -> Tensor:
    return (tensor * unit).sum(dim=-1, keepdim=True)


def _length(tensor: Tensor) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(tensor, dim=-1, keepdim=True)
    return length
