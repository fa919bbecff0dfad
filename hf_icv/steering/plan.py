"""What one call steers with. λ is a pure function of a token's row and position."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from hf_icv.steering.decay import LambdaDecay
from hf_icv.steering.rules import RULES, RuleName

Tokens: TypeAlias = Literal["all", "generated"]


@dataclass
class Shift:
    """One vector, and how strongly it acts where."""

    directions: Mapping[int, Tensor]
    weight: Tensor
    """λ before decay, in float32: [1] for all prompts, or [prompts]."""
    tokens: Tokens = "all"
    decay: LambdaDecay | None = None

    @property
    def positional(self) -> bool:
        return self.decay is not None or self.tokens != "all"

    def lambdas(self, rows: int, offsets: Tensor | None) -> Tensor:
        """λ, to broadcast over [rows, tokens, hidden]. An offset counts from the last prompt position."""
        weight = self.weight[:, None]
        if len(weight) not in (1, rows):  # beams and extra samples repeat each prompt in place
            weight = weight.repeat_interleave(rows // len(weight), dim=0)
        if offsets is not None and self.decay is not None:
            weight = weight * torch.as_tensor(self.decay.factor(offsets.clamp_min(0))).to(weight)
        if offsets is not None and self.tokens == "generated":
            weight = weight * (offsets >= 0)
        return weight[..., None]


class Plan:
    """The shifts of one `forward` or `generate` call, and their λ in the current forward pass.

    Only `generate` sets `prompt_width`: it has the runtime call `locate` before each of its passes.
    """

    def __init__(self, rule: RuleName, shifts: Sequence[Shift]) -> None:
        self.rule = RULES[rule]
        self.shifts = shifts
        self.prompt_width: int | None = None
        self.positional = any(shift.positional for shift in shifts)
        self.lambdas: list[Tensor] = []
        self.applied = False

    def locate(self, rows: int, offsets: Tensor | None) -> None:
        """Compute λ once for the forward pass to come."""
        self.lambdas = [shift.lambdas(rows, offsets) for shift in self.shifts]

    def steer(self, layer: int, hidden: Tensor) -> Tensor:
        terms = [
            (lambdas.to(hidden.device), shift.directions[layer].to(hidden.device))
            for lambdas, shift in zip(self.lambdas, self.shifts, strict=True)
            if layer in shift.directions
        ]
        if not terms:
            return hidden
        self.applied = True
        return self.rule.apply(hidden, terms)
