"""`Settings`: the one description of how an adapter is applied.

`SteeringConfig`, the stored form and the digest all follow from its fields.
"""

import hashlib
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Annotated, Any, Literal, Self, TypeAlias, get_args

from pydantic import Field

from hf_icv.backbone.layout import check_layers, resolve_layers
from hf_icv.interventions.base import Intervention
from hf_icv.records import optional
from hf_icv.registry import RULES
from hf_icv.runtime.decay import LambdaDecay, decay_from_dict, decay_to_dict, spell_decay

Tokens: TypeAlias = Literal["all", "generated"]
Check: TypeAlias = Callable[[str, Any], Any]
"""Takes a setting's name and value, and returns the value to keep or raises."""

_StoredLayers: TypeAlias = Annotated[list[int], Field(max_length=4096)] | None
_StoredDecay: TypeAlias = dict[str, str | int | float] | None

_LARGEST = 1e30  # λ is a float32

# Every saved adapter has these. A later setting counts only where it differs from its default, so that adding
# one changes neither a file nor a digest. Never extend this list.
_ALWAYS_STORED = ("strength", "scale", "rule", "layers", "tokens", "decay")


def _number(name: str, value: Any) -> float:
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(number, bool) or not isinstance(number, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not math.isfinite(number) or abs(float(number)) > _LARGEST:
        raise ValueError(f"{name} must be finite, but it is {value}. Use a number such as 1.0.")
    return float(number)


def _rule(name: str, value: Any) -> Any:
    RULES.find(value, name)
    return value


def _tokens(name: str, value: Any) -> Any:
    if value not in get_args(Tokens):
        raise ValueError(f"{name} must be one of {get_args(Tokens)}, not {value!r}.")
    return value


def _layers(name: str, value: Any) -> list[int] | None:
    return None if value is None else check_layers(value)


def _decay(name: str, value: Any) -> LambdaDecay | None:
    if not isinstance(value, LambdaDecay | None):
        raise TypeError(f"{name} must be a LambdaDecay such as ExponentialDecay(0.9), or None, not {value!r}.")
    return value


def _ceilings(name: str, value: Any) -> dict[int, float] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping) or not value or any(layer < 0 for layer in check_layers(value)):
        raise ValueError(f"{name} must map blocks, counted from 0, to numbers, as in {{12: 3.5}}, not {value!r}.")
    return {int(layer): _number(f"{name}[{layer}]", value[layer]) for layer in sorted(value)}


def _checked(check: Check, *, stored_as: Any = None) -> dict[str, Any]:
    """`stored_as` is the type in `config.json`, where that is not the field's own."""
    return {"check": check, "stored_as": stored_as}


@dataclass(frozen=True)
class Settings:
    """How an adapter is applied. `SteeringConfig` says what each field means."""

    strength: float = field(default=1.0, metadata=_checked(_number))
    scale: float = field(default=1.0, metadata=_checked(_number))
    rule: str = field(default="norm", metadata=_checked(_rule))
    layers: list[int] | None = field(default=None, metadata=_checked(_layers, stored_as=_StoredLayers))
    tokens: Tokens = field(default="all", metadata=_checked(_tokens))
    decay: LambdaDecay | None = field(default=None, metadata=_checked(_decay, stored_as=_StoredDecay))
    ceilings: dict[int, float] | None = field(default=None, metadata=_checked(_ceilings))

    def __post_init__(self) -> None:
        for setting in fields(self):
            checked = setting.metadata["check"](setting.name, getattr(self, setting.name))
            object.__setattr__(self, setting.name, checked)

    @property
    def kind(self) -> type[Intervention]:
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

    def later_changes(self) -> dict[str, Any]:
        """The settings that are not always stored, where they differ from their defaults."""
        later = (setting for setting in fields(self) if setting.name not in _ALWAYS_STORED)
        return {each.name: getattr(self, each.name) for each in later if getattr(self, each.name) != each.default}

    def digest(self, intervention: Intervention, depth: int, more: bytes = b"") -> str:
        """Of these settings, the tensors and `more`. Saved evaluations name it, so it is fixed."""
        layers = self.layers_among(intervention.layers, depth)
        text = "({strength}, {scale}, '{rule}', {layers}, '{tokens}', {decay})".format_map(
            vars(self) | {"layers": layers, "decay": spell_decay(self.decay)}
        )
        if later := self.later_changes():
            text += json.dumps(later, sort_keys=True)
        return hashlib.sha256(text.encode() + intervention.to_bytes() + more).hexdigest()[:16]

    def to_stored(self) -> dict[str, Any]:
        """As the fields of `config.json`."""
        stored = {name: getattr(self, name) for name in _ALWAYS_STORED} | self.later_changes()
        return stored | {"decay": None if self.decay is None else decay_to_dict(self.decay)}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        values = {name: stored[name] for name in SETTING_NAMES}
        if values["decay"] is not None:
            values["decay"] = decay_from_dict(values["decay"])
        return cls(**values)


SETTING_NAMES = tuple(setting.name for setting in fields(Settings))


def stored_fields() -> dict[str, Any]:
    """The settings as fields of a pydantic model."""
    return {
        setting.name: (
            setting.metadata["stored_as"] or setting.type,
            ... if setting.name in _ALWAYS_STORED else optional(setting.default),
        )
        for setting in fields(Settings)
    }
