"""`SteeringConfig`: how a vector is applied, and the form in which that is stored."""

import copy
import difflib
import math
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field
from transformers import PreTrainedConfig

from hf_icv.hub.format import FORMAT_VERSION, MODEL_TYPE, Header, check_kind
from hf_icv.models.identity import Base, Signature, portable
from hf_icv.models.layout import check_layers, resolve_layers
from hf_icv.records import Count, Name, Record
from hf_icv.reports.report import Report
from hf_icv.steering.decay import LambdaDecay, decay_from_dict, decay_to_dict
from hf_icv.steering.plan import Tokens
from hf_icv.steering.rules import RULES, RuleName
from hf_icv.steering.vector import SteeringVector

_STEERING = ("strength", "scale", "rule", "layers", "tokens", "decay")
_NAMES = ("blocks", "base_model_name_or_path", "base_revision", "lora_name_or_path", "lora_revision")
_MEASURED = ("kl", "recipe", "evaluation", "signature")
_LARGEST = 1e30  # λ is a float32


class Recipe(Record):
    """How `from_demonstrations` fitted the vector. It holds none of the demonstrations' text."""

    method: Name
    read: Name
    examples: Count
    chat: bool
    seed: int


class StoredSteering(Header):
    """A steering adapter's `config.json`."""

    kind: Literal["steering"] = "steering"
    strength: float
    scale: float
    rule: RuleName
    layers: Annotated[list[int], Field(max_length=4096)] | None
    tokens: Tokens
    decay: dict[str, str | int | float] | None
    kl: float | None = None
    recipe: Recipe | None = None
    evaluation: Report | None = None


class SteeringConfig(PreTrainedConfig):
    """How a vector is applied: λ(t) = `strength` × `scale` × `decay`(t).

    Every setting is checked when it is assigned, and takes effect on the steered model's next call.

    Args:
        strength: The user's dial. After calibration, 1 is the recommended dose and −1 its opposite.
        scale: Set by `calibrate`.
        rule: `"norm"` adds the shift to a block's output and keeps its norm, `"add"` only adds it, and
            `"mlp"` turns the MLP's output towards the vector.
        layers: The blocks to steer. By default, every block that the vector has.
        tokens: `"all"`, or `"generated"` to steer from the last prompt position on.
        decay: A schedule for λ.
        blocks: The dotted path of the model's list of blocks, where it is not found by itself.
        base_model_name_or_path, base_revision: The base to load. By default, the wrapped model's own.
        lora_name_or_path, lora_revision: The LoRA to load onto it, which a `PeftModel` does not remember.
    """

    model_type = MODEL_TYPE

    def __init__(
        self,
        strength: float = 1.0,
        scale: float = 1.0,
        rule: RuleName = "norm",
        layers: Iterable[int] | None = None,
        tokens: Tokens = "all",
        decay: LambdaDecay | None = None,
        *,
        blocks: str | None = None,
        base_model_name_or_path: str | None = None,
        base_revision: str | None = None,
        lora_name_or_path: str | None = None,
        lora_revision: str | None = None,
    ) -> None:
        super().__init__()
        self.strength = strength
        self.scale = scale
        self.rule = rule
        self.layers = None if layers is None else check_layers(layers)
        self.tokens = tokens
        self.decay = decay
        self.blocks = blocks
        self.base_model_name_or_path = base_model_name_or_path
        self.base_revision = base_revision
        self.lora_name_or_path = lora_name_or_path
        self.lora_revision = lora_revision
        self.format_version = FORMAT_VERSION
        self.kl: float | None = None  # the dose that `calibrate` measured at this scale
        self.recipe: Recipe | None = None
        self.evaluation: Report | None = None
        self.signature: Signature | None = None
        self._vector: SteeringVector | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        assign: Callable[[str, Any], None] = super().__setattr__
        assign(name, _checked(name, value))
        if name in ("scale", "rule", "layers", "tokens"):
            assign("kl", None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SteeringConfig) and self._settings() == other._settings()

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in self._settings().items() if value is not None)
        return f"SteeringConfig({', '.join(shown)})"

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*_STEERING, *_NAMES)}

    def bound_to(self, base: Base) -> Self:
        """A copy that names `base` wherever this config names nothing."""
        bound = copy.deepcopy(self)
        if bound.base_model_name_or_path in (None, base.base_model_name_or_path):
            bound.base_model_name_or_path = base.base_model_name_or_path
            bound.base_revision = bound.base_revision or base.base_revision
        bound.signature = bound.signature or base.signature
        return bound

    def belong_to(self, vector: SteeringVector) -> None:
        """Forget how another vector was fitted and what it measured, which a card would state of this one."""
        if self._vector is not None and self._vector != vector:
            self.kl = self.recipe = None
        self._vector = vector

    def layers_among(self, available: list[int], depth: int) -> list[int]:
        """The blocks to steer, given those that the vector has and the model's depth."""
        layers = available if self.layers is None else resolve_layers(self.layers, depth)
        if missing := [layer for layer in layers if layer not in available]:
            raise ValueError(
                f"The config steers layers {missing}, but the vector has only {available}. "
                "Choose among those, or fit the vector with layers=None."
            )
        return layers

    def base(self) -> Base:
        """The model that this config was bound to."""
        return Base(**{name: getattr(self, name) for name in (*_NAMES, "signature")})

    def to_dict(self) -> dict[str, Any]:
        stored = {"model_type": MODEL_TYPE, "format_version": FORMAT_VERSION, "kind": "steering"}
        stored |= {"weights": "steering.safetensors"} | self._settings()
        for name in ("base_model_name_or_path", "lora_name_or_path"):
            stored[name] = portable(getattr(self, name))
        for name in _MEASURED:
            value = getattr(self, name)
            stored[name] = value.model_dump(mode="json") if isinstance(value, Record) else value
        return stored | {"decay": None if self.decay is None else decay_to_dict(self.decay)}

    to_diff_dict = to_dict

    def to_stored(self) -> StoredSteering:
        return StoredSteering.parse(self.to_dict(), "The steering config")

    @classmethod
    def from_stored(cls, stored: StoredSteering) -> Self:
        settings = {name: getattr(stored, name) for name in (*_STEERING, *_NAMES)}
        settings["decay"] = None if stored.decay is None else decay_from_dict(stored.decay)
        config = cls(**settings)
        for name in _MEASURED:
            setattr(config, name, getattr(stored, name))
        return config

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """For `AutoConfig`. Steering keywords override what is stored, and the rest are left for the base."""
        where = str(kwargs.pop("name_or_path", "The config"))
        check_kind(config_dict, ("steering",), where)
        config = cls.from_stored(StoredSteering.parse(config_dict, where))
        config.take_overrides(kwargs)
        return (config, kwargs) if kwargs.pop("return_unused_kwargs", False) else config

    def take_overrides(self, kwargs: dict[str, Any]) -> None:
        for name in _STEERING:
            if name in kwargs:
                setattr(self, name, kwargs.pop(name))

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("A config is saved with its vector. Call save_pretrained on the steered model.")


def _checked(name: str, value: Any) -> Any:
    # transformers sets attributes of its own, so only a near miss can be told from those.
    if name not in _STEERING and (
        meant := difflib.get_close_matches(name.removeprefix("steering_"), _STEERING, 1, 0.8)
    ):
        raise AttributeError(f"SteeringConfig has no setting {name!r}. Did you mean {meant[0]!r}?")
    if name in ("strength", "scale"):
        number = value.item() if getattr(value, "ndim", None) == 0 else value
        if isinstance(number, bool) or not isinstance(number, Real):
            raise TypeError(f"{name} must be a number, not {value!r}.")
        if not math.isfinite(number) or abs(float(number)) > _LARGEST:
            raise ValueError(f"{name} must be finite, but it is {value}. Use a number such as 1.0.")
        return float(number)
    if name == "layers" and value is not None:
        return check_layers(value)
    choices = {"rule": tuple(RULES), "tokens": get_args(Tokens)}.get(name)
    if choices is not None and value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}.")
    if name == "decay" and not isinstance(value, LambdaDecay | None):
        raise TypeError(f"decay must be a LambdaDecay such as ExponentialDecay(0.9), or None, not {value!r}.")
    return str(value) if name in _NAMES and value is not None else value
