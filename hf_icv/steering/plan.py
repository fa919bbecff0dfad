"""`Plan`: the edits that one call makes, and where."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor

from hf_icv.models.layout import Layout
from hf_icv.steering.frame import Frame
from hf_icv.steering.rules import RULES, Part, Rule, Term
from hf_icv.steering.settings import Settings

Site: TypeAlias = tuple[Part, int]


@dataclass(frozen=True)
class Edit:
    """What one adapter does in one call."""

    settings: Settings
    directions: Mapping[int, Tensor]
    """[hidden] for each block that it steers."""
    multiplier: Tensor
    """The call's own factor of λ, in float32: [1] for all requests, or [requests]."""

    @property
    def positional(self) -> bool:
        """Whether λ depends on a token's offset."""
        return self.settings.decay is not None or self.settings.tokens != "all"

    def with_settings(self, **changes: Any) -> Self:
        return replace(self, settings=replace(self.settings, **changes))

    def folded(self) -> Self:
        """With strength and scale in the multiplier, so that a compiled graph does not hold them as constants."""
        multiplier = self.multiplier * (self.settings.strength * self.settings.scale)
        return replace(self.with_settings(strength=1.0, scale=1.0), multiplier=multiplier)

    def term(self, layer: int, weight: Tensor, device: torch.device) -> Term:
        """What the rule needs at one block, given the pass's λ."""
        ceilings = self.settings.ceilings
        if ceilings is None and self.settings.rule == "cap":
            raise ValueError("rule='cap' needs ceilings. Call calibrate, or set the config's ceilings={block: τ}.")
        direction = self.directions[layer]
        if direction.device != device:  # the model is spread over several
            weight, direction = weight.to(device), direction.to(device)
        return Term(weight, direction, None if ceilings is None else ceilings[layer])

    def lambdas(self, frame: Frame) -> Tensor:
        """λ for each token, to broadcast over [rows, tokens, hidden]."""
        settings = self.settings
        weight = self.multiplier * (settings.strength * settings.scale)
        weight = weight[:, None] if len(weight) == 1 else weight[frame.requests]
        if settings.decay is not None:
            weight = weight * torch.as_tensor(settings.decay.factor(frame.offsets.clamp_min(0))).to(weight)
        if settings.tokens == "generated":
            weight = weight * (frame.offsets >= 0)
        return weight[..., None]


class Plan:
    """For each site, which is a part of a block, the edits to make there.

    They go in the order of `RULES`. Those that share a rule act in one step, so that their shifts add up.
    """

    def __init__(self, edits: Sequence[Edit]) -> None:
        self.edits = edits
        self.positional = any(edit.positional for edit in edits)
        self.constant = not self.positional and all(len(edit.multiplier) == 1 for edit in edits)
        self.sites: dict[Site, list[tuple[Rule, list[int]]]] = {}
        for name, rule in RULES.items():
            members = [index for index, edit in enumerate(edits) if edit.settings.rule == name]
            for layer in {layer for index in members for layer in edits[index].directions}:
                here = [index for index in members if layer in edits[index].directions]
                self.sites.setdefault((rule.part, layer), []).append((rule, here))

    def lambdas(self, frame: Frame) -> list[Tensor]:
        """Each edit's λ in one forward pass."""
        return [edit.lambdas(frame) for edit in self.edits]

    def apply(
        self, part: Part, layer: int, hidden: Tensor, lambdas: Sequence[Tensor], *, spare: bool = False
    ) -> Tensor:
        """`hidden` [rows, tokens, hidden] after the site's edits. If it is `spare`, they may write over it."""
        framed = max(weight.shape[1] for weight in lambdas) if self.positional else 1
        if framed != 1 and framed != hidden.shape[1]:  # Dynamo gets `in` wrong for symbolic sizes
            raise ValueError(
                f"Block {layer} has {hidden.shape[1]} positions for {framed} tokens, so a decay and tokens='generated' "
                "cannot tell where the prompt ends. Steer all tokens with no decay."
            )
        for rule, members in self.sites[part, layer]:
            hidden = ((spare and rule.overwrite) or rule.apply)(
                hidden, [self.edits[index].term(layer, lambdas[index], hidden.device) for index in members]
            )
        return hidden


def steerable_layers(settings: Settings, available: list[int], layout: Layout) -> list[int]:
    """The blocks to steer among those `available` in a vector, once each is known to have the rule's part."""
    layers = layout.resolve(settings.layers_among(available, layout.depth))
    if RULES[settings.rule].part == "mlp" and (missing := [layer for layer in layers if layer not in layout.mlps]):
        raise ValueError(
            f"rule='mlp' needs an MLP whose output is added to the residual stream, and blocks {missing} "
            "of this model have none that can be found. Use rule='norm' or rule='add'."
        )
    return layers
