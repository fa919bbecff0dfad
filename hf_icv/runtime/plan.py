"""`Plan`: the edits that one call makes, and where.

λ, called `weight` in code, multiplies an edit at one token. It is the call's multiplier × strength × scale × decay.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor

from hf_icv.backbone.layout import Layout
from hf_icv.interventions.base import Intervention, Part
from hf_icv.registry import RULES
from hf_icv.runtime.frame import Frame
from hf_icv.runtime.settings import Settings

Site: TypeAlias = tuple[Part, int]


class Latch(ABC):
    """A gate's say in λ, where that is not known for each request before the call."""

    positional = False

    @property
    def layer(self) -> int | None:
        """The block whose output it has to `see` in each pass."""
        return None

    def see(self, hidden: Tensor, frame: Frame) -> None:
        return None

    @abstractmethod
    def is_open(self, frame: Frame) -> Tensor:
        """A bool that broadcasts to [rows, tokens]."""


@dataclass(frozen=True)
class Edit:
    """What one adapter does in one call."""

    settings: Settings
    intervention: Intervention
    layers: Sequence[int]
    """The blocks that it steers."""
    multiplier: Tensor
    """The call's own factor of λ, in float32: [1] for all requests, or [requests]."""
    latch: Latch | None = None

    @classmethod
    def of(cls, settings: Settings, intervention: Intervention, layout: Layout, multiplier: Tensor) -> Self:
        """At the blocks that the settings choose, and on the multiplier's device."""
        moved = intervention.map(lambda tensor: tensor.to(multiplier.device))
        return cls(settings, moved, steerable_layers(settings, intervention.layers, layout), multiplier)

    @property
    def positional(self) -> bool:
        """Whether λ depends on a token's offset."""
        settings, latch = self.settings, self.latch
        return settings.decay is not None or settings.tokens != "all" or (latch is not None and latch.positional)

    def with_settings(self, **changes: Any) -> Self:
        return replace(self, settings=replace(self.settings, **changes))

    def folded(self) -> Self:
        """With strength and scale in the multiplier, so that a compiled graph does not hold them as constants."""
        multiplier = self.multiplier * (self.settings.strength * self.settings.scale)
        return replace(self.with_settings(strength=1.0, scale=1.0), multiplier=multiplier)

    def term(self, layer: int, weight: Tensor, device: torch.device) -> tuple[Any, ...]:
        """What the intervention needs at one block, given the pass's λ."""
        ceilings = self.settings.ceilings
        term = self.intervention.term(layer, weight, None if ceilings is None else ceilings[layer])
        if weight.device == device:
            return term
        return tuple(part.to(device) if isinstance(part, Tensor) else part for part in term)  # a model on several

    def lambdas(self, frame: Frame) -> Tensor:
        """λ for each token, to broadcast over [rows, tokens, hidden]."""
        settings = self.settings
        weight = self.multiplier * (settings.strength * settings.scale)
        weight = weight[:, None] if len(weight) == 1 else weight[frame.requests]
        if settings.decay is not None:
            weight = weight * torch.as_tensor(settings.decay.factor(frame.offsets.clamp_min(0))).to(weight)
        if settings.tokens == "generated":
            weight = weight * (frame.offsets >= 0)
        if self.latch is not None:
            weight = weight * self.latch.is_open(frame)
        return weight[..., None]


class Plan:
    """For each site, which is a part of a block, the edits to make there.

    They go in the order of `RULES`. Those that share a rule act in one step, so that their shifts add up.
    """

    def __init__(self, edits: Sequence[Edit]) -> None:
        self.edits = edits
        self.positional = any(edit.positional for edit in edits)
        self.constant = not self.positional and all(len(edit.multiplier) == 1 for edit in edits)
        self.latches: dict[Site, list[Latch]] = {}
        for edit in edits:
            if edit.latch is not None and edit.latch.layer is not None:
                self.latches.setdefault(("block", edit.latch.layer), []).append(edit.latch)
        self.sites: dict[Site, list[tuple[type[Intervention], list[int]]]] = {}
        for rule in RULES:
            members = [index for index, edit in enumerate(edits) if edit.settings.rule == rule]
            for layer in {layer for index in members for layer in edits[index].layers}:
                here = [index for index in members if layer in edits[index].layers]
                kind = type(edits[here[0]].intervention)
                self.sites.setdefault((kind.part, layer), []).append((kind, here))

    def lambdas(self, frame: Frame) -> list[Tensor]:
        """Each edit's λ in one forward pass."""
        return [edit.lambdas(frame) for edit in self.edits]

    def apply(self, site: Site, hidden: Tensor, lambdas: Sequence[Tensor], *, may_overwrite: bool = False) -> Tensor:
        """`hidden` [rows, tokens, hidden] after the site's edits."""
        framed = max(weight.shape[1] for weight in lambdas) if self.positional else 1
        if framed != 1 and framed != hidden.shape[1]:  # Dynamo gets `in` wrong for symbolic sizes
            raise ValueError(
                f"Block {site[1]} has {hidden.shape[1]} positions for {framed} tokens, so a decay and "
                "tokens='generated' cannot tell where the prompt ends. Steer all tokens with no decay."
            )
        for kind, members in self.sites[site]:
            terms = [self.edits[index].term(site[1], lambdas[index], hidden.device) for index in members]
            edited = (kind.overwrite if may_overwrite else kind.edit)(hidden, terms)
            hidden = edited if edited.dtype == hidden.dtype else edited.to(hidden.dtype)
        return hidden


def steerable_layers(settings: Settings, available: list[int], layout: Layout) -> list[int]:
    """The blocks to steer among those `available`, once each is known to have the rule's part."""
    layers = layout.resolve(settings.layers_among(available, layout.depth))
    if settings.rule_class.part == "mlp" and (missing := [layer for layer in layers if layer not in layout.mlps]):
        raise ValueError(
            f"rule={settings.rule!r} needs an MLP whose output is added to the residual stream, and blocks "
            f"{missing} of this model have none that can be found. Use rule='norm' or rule='add'."
        )
    return layers
