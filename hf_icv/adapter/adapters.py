"""A steered model's named adapters, and which of them are active."""

import re
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self, TypeAlias

import torch
from torch import Tensor, nn

from hf_icv.adapter.config import SteeringConfig
from hf_icv.adapter.merge import refuse_merged
from hf_icv.backbone.core import Model, input_device, unwrap
from hf_icv.backbone.identity import check_model_hint, check_same_model, describe
from hf_icv.backbone.layout import Layout, resolve_layers
from hf_icv.backbone.weights import Fingerprint, fingerprint
from hf_icv.interventions.base import Intervention, VectorIntervention
from hf_icv.interventions.vector import Origin, SteeringVector, origin_of, vector_from
from hf_icv.registry import RULES
from hf_icv.runtime.plan import Edit, steerable_layers
from hf_icv.runtime.settings import Settings

BASE = "__base__"
Names: TypeAlias = str | Sequence[str]

# Writers take turns. Readers take no lock, which a compiled graph could not: they hold on to one `Snapshot`.
_changing = threading.Lock()


class Adapter(nn.Module):
    """A config and its tensors. A module, so that the tensors follow `.to(device)` and are in `state_dict`."""

    def __init__(self, config: SteeringConfig, intervention: Intervention, layout: Layout, base: Fingerprint) -> None:
        super().__init__()
        intervention.check(layout.width)
        self.config = config
        self.layout = layout
        self.base_when_added = base
        self.layers = resolve_layers(intervention.layers, layout.depth)
        self.tensor_names = tuple(intervention.tensors)
        with torch.inference_mode(False):  # a tensor made in inference mode could not join a backward pass
            for name, tensor in intervention.tensors.items():
                self.register_buffer(name, tensor.detach().to(torch.float32, copy=True))
        self.steered_layers()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a move to another device, but stay in float32."""
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device))  # type: ignore[no-any-return,no-untyped-call]

    def set_requires_grad(self, required: bool) -> None:
        """The tensors are buffers until they are first trained."""
        rule = self.config.settings.rule_class
        for name, buffer in list(self.named_buffers()) if required else ():
            if name in rule.shapes and name not in rule.frozen:
                setattr(self, name, nn.Parameter(buffer))
        self.requires_grad_(required)

    def extra_repr(self) -> str:
        return f"rule={self.config.rule!r}, layers={self.config.layers or self.layers}"

    @property
    def intervention(self) -> Intervention:
        """The live tensors, under the config's present rule."""
        return self._under(self.config.settings)

    def _under(self, settings: Settings) -> Intervention:
        return settings.rule_class.among(self.layers, {name: getattr(self, name) for name in self.tensor_names})

    @property
    def vector(self) -> SteeringVector | None:
        """A copy of the directions, if that is what the tensors are."""
        if not isinstance(intervention := self.intervention, VectorIntervention):
            return None
        origin = Origin(bases=(self.config.base(),), uncalibrated=self.config.lacks_scale())
        return vector_from(intervention.vector.directions, origin)

    @torch.no_grad()
    def take(self, intervention: Intervention) -> None:
        """Replace the tensors in place, so that an optimiser keeps hold of them."""
        for name, tensor in intervention.tensors.items():
            getattr(self, name).copy_(tensor)

    def digest(self) -> str:
        """Changes with anything that changes what the adapter does."""
        return self.config.digest(self.intervention, self.layout.depth)

    def steered_layers(self) -> list[int]:
        """The config's layers, resolved against the tensors and the model."""
        return steerable_layers(self.config.settings, self.layers, self.layout)

    def edit(self, multiplier: Tensor) -> Edit:
        """What this adapter does in a call, on the multiplier's device. The config is read once, here."""
        if self.config.lacks_scale() and multiplier.any():
            self.config.check_scale()
        settings = self.config.settings
        return Edit.of(settings, self._under(settings), self.layout, multiplier)


@dataclass(frozen=True)
class Snapshot:
    """The adapters at one moment. A change makes a new snapshot, so a call under way keeps the one it began with."""

    adapters: dict[str, Adapter]
    active: tuple[str, ...]

    def __getitem__(self, name: str) -> Adapter:
        return self.adapters[pick_name(name, self.adapters, active=())]

    @property
    def main(self) -> str:
        """The adapter that is saved in a folder itself, and not in a subfolder, whichever are selected."""
        return "default" if "default" in self.adapters else next(iter(self.adapters))

    def contents(self, names: Sequence[str]) -> list[tuple[SteeringConfig, Intervention]]:
        """The config and the tensors of each adapter that is named."""
        return [(self[name].config, self[name].intervention) for name in names]

    def pick(self, name: str | None) -> Adapter:
        """The adapter of that name, or for `None` the only active one."""
        return self.adapters[pick_name(name, self.adapters, self.active)]


class AdapterSet(nn.Module):
    """Owns the adapters, and knows whether steering is switched off."""

    def __init__(self, layout: Layout, blocks: str | None) -> None:
        super().__init__()
        self.layout = layout
        self.snapshot = Snapshot({}, ())
        self._blocks = blocks
        self._disablers: list[object] = []
        self.switched_on = True

    @property
    def enabled(self) -> bool:
        return self.switched_on and not self._disablers

    def add(self, name: str, config: SteeringConfig, vector: SteeringVector | Intervention, model: Model) -> None:
        """Add an adapter with a copy of `config` that is bound to `model`."""
        if not is_adapter_name(name):
            raise ValueError(f"{name!r} cannot name an adapter. Use letters, digits, '_' and '-', and not {BASE!r}.")
        if checked_config(config).blocks not in (None, self.layout.path):
            raise ValueError(f"The config has blocks={config.blocks!r}, but this model steers {self.layout.path!r}.")
        if not isinstance(vector, SteeringVector | Intervention):
            raise TypeError(f"vector must be a SteeringVector, such as fit_icv returns, not {type(vector).__name__}.")
        base, origin = describe(model, self.layout), _origin(vector)
        _check_rows(origin.rows, self.layout.depth)
        if config.signature is not None:
            check_same_model(config.base(), base, "adapter", allow_other=config.allow_other_model)
        config = config.bound_to(base)
        config.blocks = self._blocks
        config.follow(origin)
        adapter = Adapter(config, config.settings.rule_class.of(vector), self.layout, fingerprint(unwrap(model)))
        config.belong_to(adapter.intervention)
        for fitted in origin.bases:
            check_same_model(fitted, base, "vector", allow_other=config.allow_other_model)
        if not config.allow_other_model:
            check_model_hint(origin.model_hint, base)
            refuse_merged(model, adapter.intervention)
        adapter.to(input_device(model))
        with _changing:
            if name in self.snapshot.adapters:
                raise ValueError(f"There is already an adapter {name!r}. Choose another name, or delete it first.")
            self._replace(self.snapshot.adapters | {name: adapter}, self.snapshot.active)

    def activate(self, names: Sequence[str]) -> None:
        with _changing:
            for name in names:
                pick_name(name, self.snapshot.adapters, active=())
            self._replace(self.snapshot.adapters, list(dict.fromkeys(names)))

    def delete(self, names: Sequence[str]) -> None:
        """As in PEFT, another adapter becomes active if these were the only active ones."""
        with _changing:
            gone, active = [self.snapshot[name] for name in names], self.snapshot.active
            left = {name: adapter for name, adapter in self.snapshot.adapters.items() if adapter not in gone}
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
        self.snapshot = Snapshot(adapters, tuple(active))
        # A new dict, as another thread may be walking the modules. The prefix lets an adapter be called "train".
        self._modules = {f"adapter_{name}": adapter for name, adapter in adapters.items()}


def listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def is_adapter_name(name: object) -> bool:
    """It also names a subfolder."""
    return isinstance(name, str) and re.fullmatch(r"\w[\w-]*", name) is not None and name != BASE


def _origin(given: SteeringVector | Intervention) -> Origin:
    if isinstance(given, SteeringVector):
        return origin_of(given)
    if (rule := next((name for name in RULES if RULES.find(name, "rule") is type(given)), None)) is None:
        raise ValueError(f"{type(given).__name__} has no name to be saved under. Add it to hf_icv.registry.RULES.")
    return Origin(rule=rule)


def _check_rows(rows: int | None, depth: int) -> None:
    if rows not in (None, depth + 1):
        cure = f"Read it again with depth={depth}." if rows == depth else "It was made for another model."
        raise ValueError(
            f"The vector's file has {rows} rows, and the first was taken for the embeddings', but this model has "
            f"{depth} blocks. {cure}"
        )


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
