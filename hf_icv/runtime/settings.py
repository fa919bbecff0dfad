"""`Settings`: how an adapter is applied. `SteeringConfig` holds one, and the stored form and the digest follow it."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from numbers import Real
from typing import Any, Literal, Self, TypeAlias, get_args

from hf_icv.backbone.layout import check_layers, resolve_layers
from hf_icv.interventions.base import Intervention
from hf_icv.registry import RULES
from hf_icv.runtime.decay import LambdaDecay, decay_from_dict, decay_to_dict, spell_decay

Tokens: TypeAlias = Literal["all", "generated"]


_LARGEST = 1e30  # λ is a float32


def _number(name: str, value: Any) -> float:
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(number, bool) or not isinstance(number, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not math.isfinite(number) or abs(float(number)) > _LARGEST:
        raise ValueError(f"{name} must be finite, but it is {value}. Use a number such as 1.0.")
    return float(number)


def _ceilings(value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping) or not value or any(layer < 0 for layer in check_layers(value)):
        raise ValueError(f"ceilings must map blocks, counted from 0, to numbers, as in {{12: 3.5}}, not {value!r}.")
    return {int(layer): _number(f"ceilings[{layer}]", value[layer]) for layer in sorted(value)}


@dataclass(frozen=True)
class Settings:
    """How an adapter is applied. `SteeringConfig` says what each field means."""

    strength: float = 1.0
    scale: float = 1.0
    rule: str = "norm"
    layers: list[int] | None = None
    tokens: Tokens = "all"
    decay: LambdaDecay | None = None
    ceilings: dict[int, float] | None = None

    def __post_init__(self) -> None:
        RULES.find(self.rule, "rule")
        if self.tokens not in get_args(Tokens):
            raise ValueError(f"tokens must be one of {get_args(Tokens)}, not {self.tokens!r}.")
        if not isinstance(self.decay, LambdaDecay | None):
            raise TypeError(f"decay must be a LambdaDecay such as ExponentialDecay(0.9), or None, not {self.decay!r}.")
        assign = partial(object.__setattr__, self)
        assign("strength", _number("strength", self.strength))
        assign("scale", _number("scale", self.scale))
        assign("layers", None if self.layers is None else check_layers(self.layers))
        assign("ceilings", None if self.ceilings is None else _ceilings(self.ceilings))

    @property
    def rule_class(self) -> type[Intervention]:
        """The intervention that the rule names."""
        return RULES.find(self.rule, "rule")

    def layers_among(self, available: list[int], depth: int) -> list[int]:
        """The blocks to steer, given those that the adapter has tensors for and the model's depth."""
        chosen = self.layers or self.ceilings
        layers = available if chosen is None else resolve_layers(chosen, depth)
        if self.ceilings is not None and self.rule != "cap":
            raise ValueError(
                f"ceilings are for rule='cap', and would do nothing under rule={self.rule!r}. Set them to None."
            )
        if self.ceilings is not None and (bare := [layer for layer in layers if layer not in self.ceilings]):
            raise ValueError(
                f"The config caps layers {bare}, which have no ceilings. Call calibrate, or give them some."
            )
        if missing := [layer for layer in layers if layer not in available]:
            raise ValueError(
                f"The config steers layers {missing}, but the vector has only {available}. "
                "Choose among those, or fit the vector with layers=None."
            )
        return layers

    def digest(self, intervention: Intervention, depth: int, more: bytes = b"") -> str:
        """Of these settings, the tensors and `more`. Saved evaluations name it, so it is fixed."""
        layers = self.layers_among(intervention.layers, depth)
        text = f"({self.strength}, {self.scale}, '{self.rule}', {layers}, '{self.tokens}', {spell_decay(self.decay)})"
        if self.ceilings is not None:
            text += json.dumps({"ceilings": self.ceilings}, sort_keys=True)
        return hashlib.sha256(text.encode() + intervention.to_bytes() + more).hexdigest()[:16]

    def to_stored(self) -> dict[str, Any]:
        """As the fields of `config.json`."""
        stored = {name: value for name, value in vars(self).items() if value is not None or name != "ceilings"}
        return stored | {"decay": None if self.decay is None else decay_to_dict(self.decay)}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        values = {name: stored[name] for name in SETTING_NAMES}
        if values["decay"] is not None:
            values["decay"] = decay_from_dict(values["decay"])
        return cls(**values)


SETTING_NAMES = tuple(setting.name for setting in fields(Settings))
