"""A steered model's named adapters, and which of them are active."""

import re
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from hf_icv.adapter.config import SteeringConfig
from hf_icv.adapter.merge import refuse_merged
from hf_icv.models.core import Model, input_device, unwrap
from hf_icv.models.identity import check_model_hint, check_same_model, describe
from hf_icv.models.layout import Layout, resolve_layers
from hf_icv.models.weights import Fingerprint, fingerprint
from hf_icv.steering.plan import Edit, steerable_layers
from hf_icv.steering.vector import Origin, SteeringVector, origin_of, vector_from

BASE = "__base__"

# Writers take turns. Readers take no lock, which a compiled graph could not: they hold on to one `Roster`.
_changing = threading.Lock()


class Adapter(nn.Module):
    """A config and its vector. A module, so that the directions follow `.to(device)` and are in `state_dict`."""

    directions: Tensor  # [layers, hidden]

    def __init__(self, config: SteeringConfig, vector: SteeringVector, layout: Layout, base: Fingerprint) -> None:
        super().__init__()
        if vector.hidden_size != layout.width:
            raise ValueError(
                f"The vector has width {vector.hidden_size}, but the model's hidden size is {layout.width}. "
                "A vector belongs to the model it was fitted on, so fit one on this model."
            )
        directions = vector.directions
        self.config = config
        self.layout = layout
        self.base_when_added = base
        self.layers = resolve_layers(directions, layout.depth)
        with torch.inference_mode(False):
            self.register_buffer("directions", torch.stack(list(directions.values())))
        self.steered_layers()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a move to another device, but stay in float32."""
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device))  # type: ignore[no-any-return,no-untyped-call]

    def set_requires_grad(self, required: bool) -> None:
        """The directions are a buffer until they are first trained."""
        if required and not isinstance(self.directions, nn.Parameter):
            self.directions = nn.Parameter(self.directions)
        self.directions.requires_grad_(required)

    def extra_repr(self) -> str:
        return f"rule={self.config.rule!r}, layers={self.config.layers or self.layers}"

    @property
    def vector(self) -> SteeringVector:
        origin = Origin(bases=(self.config.base(),), uncalibrated=self.config.lacks_scale())
        return vector_from(dict(zip(self.layers, self.directions, strict=True)), origin)

    @torch.no_grad()
    def take(self, vector: SteeringVector) -> None:
        """Replace the directions in place, so that an optimiser keeps hold of them."""
        self.directions.copy_(torch.stack(list(vector.directions.values())))

    def steered_layers(self) -> list[int]:
        """The config's layers, resolved against the vector and the model."""
        return steerable_layers(self.config.settings, self.layers, self.layout)

    def edit(self, multiplier: Tensor) -> Edit:
        """What this adapter does in a call, on the multiplier's device. The config is read once, here."""
        if self.config.lacks_scale() and multiplier.any():
            self.config.check_scale()
        settings = self.config.settings
        rows = dict(zip(self.layers, self.directions.to(multiplier.device).unbind(), strict=True))
        layers = steerable_layers(settings, self.layers, self.layout)
        return Edit(settings, {layer: rows[layer] for layer in layers}, multiplier)


@dataclass(frozen=True)
class Roster:
    """The adapters at one moment. A change makes a new roster, so a call under way keeps the one it began with."""

    adapters: dict[str, Adapter]
    active: tuple[str, ...]

    def __getitem__(self, name: str) -> Adapter:
        return self.adapters[pick_name(name, self.adapters, active=())]

    @property
    def main(self) -> str:
        """The adapter that is saved in a folder itself, and not in a subfolder, whichever are selected."""
        return "default" if "default" in self.adapters else next(iter(self.adapters))

    def pick(self, name: str | None) -> Adapter:
        """The adapter of that name, or for `None` the only active one."""
        return self.adapters[pick_name(name, self.adapters, self.active)]


class AdapterSet(nn.Module):
    """Owns the roster, and whether steering is switched off."""

    def __init__(self, layout: Layout, blocks: str | None) -> None:
        super().__init__()
        self.layout = layout
        self.roster = Roster({}, ())
        self._blocks = blocks
        self._disablers: list[object] = []
        self.switched_on = True

    @property
    def enabled(self) -> bool:
        return self.switched_on and not self._disablers

    def add(self, name: str, config: SteeringConfig, vector: SteeringVector, model: Model) -> None:
        """Add an adapter with a copy of `config` that is bound to `model`."""
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name) or name == BASE:
            raise ValueError(f"{name!r} cannot name an adapter. Use letters, digits, '_' and '-', and not {BASE!r}.")
        if checked_config(config).blocks not in (None, self.layout.path):
            raise ValueError(f"The config has blocks={config.blocks!r}, but this model steers {self.layout.path!r}.")
        if not isinstance(vector, SteeringVector):
            raise TypeError(f"vector must be a SteeringVector, such as fit_icv returns, not {type(vector).__name__}.")
        base, origin = describe(model, self.layout), origin_of(vector)
        if config.signature is not None:
            check_same_model(config.base(), base, "adapter", allow_other=config.allow_other_model)
        config = config.bound_to(base)
        config.blocks = self._blocks
        config.follow(origin)
        config.belong_to(vector)
        adapter = Adapter(config, vector, self.layout, fingerprint(unwrap(model))).to(input_device(model))
        for fitted in origin.bases:
            check_same_model(fitted, base, "vector", allow_other=config.allow_other_model)
        if not config.allow_other_model:
            check_model_hint(origin.model_hint, base)
            refuse_merged(model, vector)
        with _changing:
            if name in self.roster.adapters:
                raise ValueError(f"There is already an adapter {name!r}. Choose another name, or delete it first.")
            self._replace(self.roster.adapters | {name: adapter}, self.roster.active)

    def activate(self, names: Sequence[str]) -> None:
        with _changing:
            for name in names:
                pick_name(name, self.roster.adapters, active=())
            self._replace(self.roster.adapters, list(dict.fromkeys(names)))

    def delete(self, names: Sequence[str]) -> None:
        """As in PEFT, another adapter becomes active if these were the only active ones."""
        with _changing:
            gone, active = [self.roster[name] for name in names], self.roster.active
            left = {name: adapter for name, adapter in self.roster.adapters.items() if adapter not in gone}
            self._replace(left, [name for name in active if name in left] or list(left)[: bool(active)])

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Blocks may nest, and overlap between threads."""
        self._disablers.append(token := object())
        try:
            yield
        finally:
            self._disablers.remove(token)

    def _replace(self, adapters: dict[str, Adapter], active: Sequence[str]) -> None:
        self.roster = Roster(adapters, tuple(active))
        # A new dict, as another thread may be walking the modules. The prefix lets an adapter be called "train".
        self._modules = {f"adapter_{name}": adapter for name, adapter in adapters.items()}


def pick_name(name: str | None, known: Collection[str], active: Sequence[str]) -> str:
    """`name` if it is known, or for `None` the only active adapter's."""
    if name is None:
        if len(active) != 1:
            raise ValueError(f"The active adapters are {list(active)}. Choose one with adapter_name=.")
        return active[0]
    if name not in known:
        raise ValueError(f"There is no adapter {name!r}. Choose from {list(known)}.")
    return name


def checked_config(config: SteeringConfig) -> SteeringConfig:
    if not isinstance(config, SteeringConfig):
        raise TypeError(f"config must be a SteeringConfig, not {type(config).__name__}. It comes before the vector.")
    return config
