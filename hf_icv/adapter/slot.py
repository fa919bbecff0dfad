"""One named adapter inside a steered model: a config and its vector."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from hf_icv.adapter.config import SteeringConfig
from hf_icv.models.layout import Layout, resolve_layers
from hf_icv.steering.decay import LambdaDecay
from hf_icv.steering.plan import Shift
from hf_icv.steering.rules import RULES
from hf_icv.steering.vector import SteeringVector


class Slot(nn.Module):
    """A module, so that the directions follow `.to(device)` and appear in `state_dict`."""

    directions: Tensor

    def __init__(self, config: SteeringConfig, vector: SteeringVector, layout: Layout) -> None:
        super().__init__()
        if not isinstance(vector, SteeringVector):
            raise TypeError(f"vector must be a SteeringVector, such as fit_icv returns, not {type(vector).__name__}.")
        if vector.hidden_size != layout.width:
            raise ValueError(
                f"The vector has width {vector.hidden_size}, but the model's hidden size is {layout.width}. "
                "A vector belongs to the model it was fitted on, so fit one on this model."
            )
        directions = vector.directions
        self.config = config
        self.layout = layout
        self.layers = resolve_layers(directions, layout.depth)
        with torch.inference_mode(False):
            self.register_buffer("directions", torch.stack(list(directions.values())))
        self.steered_layers()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a move to another device, but stay in float32."""
        self.directions = self.directions.to(fn(self.directions).device)
        return self

    def extra_repr(self) -> str:
        return f"rule={self.config.rule!r}, layers={self.config.layers or self.layers}"

    @property
    def vector(self) -> SteeringVector:
        return SteeringVector(dict(zip(self.layers, self.directions, strict=True)))

    def steered_layers(self) -> list[int]:
        """Checked on every call, because the config can be edited between calls."""
        config = self.config
        layers = config.layers_among(self.layers, self.layout.depth)
        if RULES[config.rule].site == "mlp" and (missing := [i for i in layers if i not in self.layout.mlps]):
            raise ValueError(
                f"rule='mlp' needs an MLP whose output is added to the residual stream, and blocks {missing} "
                "of this model have none that can be found. Use rule='norm' or rule='add'."
            )
        return layers

    def shift(self, multiplier: Tensor, decay: LambdaDecay | None = None) -> Shift:
        """What this adapter does in a call, on the multiplier's device. `decay` replaces the config's."""
        config = self.config
        rows = dict(zip(self.layers, self.directions.to(multiplier.device).unbind(), strict=True))
        return Shift(
            {layer: rows[layer] for layer in self.steered_layers()},
            multiplier * (config.strength * config.scale),
            config.tokens,
            config.decay if decay is None else decay,
        )
