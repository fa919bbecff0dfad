"""`SteeringConfig`: how a vector is applied, and the form in which that is stored."""

import copy
import difflib
import hashlib
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

from pydantic import Field
from transformers import PreTrainedConfig

from hf_icv.auto_loading import MODEL_TYPE
from hf_icv.backbone.identity import Base, Signature, has_same_weights, is_hub_id, portable
from hf_icv.fit.method import Recipe
from hf_icv.interventions.base import Intervention
from hf_icv.interventions.vector import Origin
from hf_icv.probes.concept.detector import Gate, StoredGate
from hf_icv.records import Name, Record, optional
from hf_icv.runtime.decay import LambdaDecay
from hf_icv.runtime.settings import SETTING_NAMES, Settings, Tokens
from hf_icv.store.choices import ChoiceReport
from hf_icv.store.explanation import Explanation
from hf_icv.store.findings import FINDINGS
from hf_icv.store.format import Header, current_config
from hf_icv.store.migrations import FORMAT_VERSION
from hf_icv.store.report import Report
from hf_icv.tokens.chat import check_template_kwargs, refuse_unknown_variables, text_tokenizer
from hf_icv.tokens.tokenizing import Tokenizer

WEIGHTS_NAME = "steering.safetensors"
_LONGEST_DESCRIPTION = 500


def _check_description(text: str | None) -> str | None:
    if text is not None and (not isinstance(text, str) or len(text) > _LONGEST_DESCRIPTION):
        raise ValueError(
            f"description must be one line of up to {_LONGEST_DESCRIPTION} characters, not {reprlib.repr(text)}. "
            "Longer notes can go in the saved README."
        )
    return " ".join((text or "").split()) or None


_NAMES = tuple(name for name in Base.model_fields if name not in ("architecture", "signature"))
_NOTES: dict[str, Callable[[Any], Any]] = {
    "chat_template_kwargs": check_template_kwargs,
    "description": _check_description,
}
_MEASURED = ("kl", "recipe", *FINDINGS, "architecture", "signature")
_REVISIONS = {"base_model_name_or_path": "base_revision", "lora_name_or_path": "lora_revision"}


class StoredSteering(Header):
    """A steering adapter's `config.json`: the header, the settings, and what was measured."""

    kind: Literal["steering"] = "steering"
    strength: float
    scale: float
    rule: Name
    layers: Annotated[list[int], Field(max_length=4096)] | None
    tokens: Tokens
    decay: dict[str, str | int | float] | None
    ceilings: dict[int, float] | None = optional()
    description: str | None = optional()
    chat_template_kwargs: dict[str, Any] | None = optional()
    gate: StoredGate | None = optional()
    kl: float | None = None
    recipe: Recipe | None = None
    evaluation: Report | None = None
    choices: ChoiceReport | None = optional()
    explanation: Explanation | None = optional()


class SteeringConfig(PreTrainedConfig):
    """Says how a steering vector is applied. The vector is multiplied by `strength` × `scale` × `decay`.

    Each argument is also an attribute. A value that you assign is checked at once, and takes effect on the steered
    model's next call. Assigning to an unknown name raises an error.

    Args:
        strength: How hard to steer. After calibration, 1 is the recommended amount, and −1 is its opposite.
        scale: The factor that `calibrate` sets, which is otherwise 1. A vector from `fit_icv` cannot be used until it
            has a scale, or a strength other than ±1.
        rule: `"add"` adds the vector to a block's output, and `"norm"` also restores that output's norm. `"mlp"` turns
            the MLP's output towards the vector. `"remove"` erases the vector's direction from a block's output, and
            `"cap"` limits it to a ceiling. The default is `"norm"`, or `"add"` for a vector from a GGUF file.
            `"low-rank"` adds a shift that depends on the activation, and needs the tensors that practice trains.
        layers: The blocks to steer. By default, all that the vector has, or for `"cap"` all that have a ceiling.
        tokens: `"all"`, or `"generated"` to steer only from the prompt's last token on.
        decay: A schedule that weakens steering as generation goes on.
        ceilings: For `"cap"`, the largest component along the vector that each block may output. `calibrate` sets them.
        base_model_name_or_path, base_revision: The base model to load with the adapter. By default, the wrapped one.
        lora_name_or_path, lora_revision: A LoRA to load onto that base model.

    Attributes:
        kl: The KL divergence that calibration measured. Assigning the scale, rule, layers, tokens or ceilings resets it
            to `None`.
        recipe: The `Recipe`, which records how the vector was fitted, or `None`.
        evaluation, choices, explanation: The `Report`, the `ChoiceReport` and the `Explanation` that
            `attach_evaluation` attached, or `None`.
        signature: The `Signature` that identifies the base model, or `None`.
        gate: The gate that `set_gate` set, or `None`.
        architecture: The name of the base model's class, which decides the head that it is loaded with.
        model_type: Always `"hf_icv"`.
        format_version: The version of the stored format.
    """

    model_type = MODEL_TYPE

    def __init__(
        self,
        strength: float = 1.0,
        scale: float | None = None,
        rule: str | None = None,
        layers: Iterable[int] | None = None,
        tokens: Tokens = "all",
        decay: LambdaDecay | None = None,
        *,
        ceilings: Mapping[int, float] | None = None,
        blocks: str | None = None,
        base_model_name_or_path: str | None = None,
        base_revision: str | None = None,
        lora_name_or_path: str | None = None,
        lora_revision: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        description: str | None = None,
        allow_other_model: bool = False,
    ) -> None:
        super().__init__()
        given: dict[str, Any] = {name: value for name, value in (("scale", scale), ("rule", rule)) if value is not None}
        self.settings = Settings(
            strength,
            layers=cast(Any, layers),
            tokens=tokens,
            decay=decay,
            ceilings=cast(Any, ceilings),
            **given,
        )
        self._left_open = frozenset({"scale", "rule"} - given.keys())  # for the vector to decide
        self.allow_other_model = allow_other_model
        self.blocks = blocks
        self.base_model_name_or_path = base_model_name_or_path
        self.base_revision = base_revision
        self.lora_name_or_path = lora_name_or_path
        self.lora_revision = lora_revision
        self.chat_template_kwargs = chat_template_kwargs
        self.description = description
        self.gate: Gate | None = None
        self.architecture: str | None = None
        self.format_version = FORMAT_VERSION
        self.kl: float | None = None  # what `calibrate` measured at this scale
        self.recipe: Recipe | None = None
        self.evaluation: Report | None = None
        self.choices: ChoiceReport | None = None
        self.explanation: Explanation | None = None
        self.signature: Signature | None = None
        self._tensors_digest: bytes | None = None
        self._read_from: tuple[str, StoredSteering] | None = None

    def __getattr__(self, name: str) -> Any:
        if name not in SETTING_NAMES:
            raise AttributeError(f"'{type(self).__name__}' object has no attribute {name!r}")
        return getattr(self.settings, name)

    def __setattr__(self, name: str, value: Any) -> None:
        assign: Callable[[str, Any], None] = super().__setattr__
        if name in SETTING_NAMES:
            assign("settings", replace(self.settings, **{name: value}))
            assign("_left_open", self._left_open - {name})
            if name not in ("strength", "decay"):  # the KL is measured without these two
                assign("kl", None)
            return
        if name == "settings":
            assign("_left_open", frozenset())
        is_built = "_read_from" in vars(self)
        if is_built and not (name.startswith("_") or hasattr(self, name)):
            meant = difflib.get_close_matches(
                name.removeprefix("steering_"), (*SETTING_NAMES, *_NAMES, *_NOTES), 1, 0.8
            )
            hint = f"Did you mean {meant[0]!r}?" if meant else f"The settings are {', '.join(SETTING_NAMES)}."
            raise AttributeError(f"SteeringConfig has no setting {name!r}. {hint}")
        if is_built and name in _REVISIONS and is_hub_id(old := getattr(self, name)) and old != str(value):
            assign(_REVISIONS[name], None)  # it was the old repo's
        if name == "gate" and not isinstance(value, Gate | None):
            raise TypeError("A gate is set on the steered model, with set_gate(probe, threshold).")
        if name in _NOTES:
            value = _NOTES[name](value)
        assign(name, str(value) if name in _NAMES and value is not None else value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SteeringConfig) and self._compared() == other._compared()

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in self._compared().items() if value is not None)
        return f"SteeringConfig({', '.join(shown)})"

    def _compared(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*SETTING_NAMES, *_NAMES, *_NOTES, "gate")}

    def bound_to(self, base: Base) -> Self:
        """A copy that names `base` wherever this config names nothing."""
        bound = copy.deepcopy(self)
        has_moved = not (is_hub_id(name := bound.base_model_name_or_path) or Path(name or ".").exists())
        if bound.signature is not None and (has_moved or not has_same_weights(self.base(), base)):  # or is a fine-tune
            bound.base_model_name_or_path = base.base_model_name_or_path
            if not base.signature.has_lora:
                bound.lora_name_or_path = bound.lora_revision = None
        if bound.base_model_name_or_path in (None, base.base_model_name_or_path):
            bound.base_model_name_or_path = base.base_model_name_or_path
            bound.base_revision = bound.base_revision or base.base_revision
        bound.signature = bound.signature or base.signature
        bound.architecture = base.architecture
        return bound

    def follow(self, origin: Origin) -> None:
        """Take what was left open from a vector's origin. An uncalibrated one leaves the scale open."""
        if "rule" in self._left_open and origin.rule is not None:
            self.rule = origin.rule
        if not origin.uncalibrated:
            self._left_open -= {"scale"}

    def lacks_scale(self) -> bool:
        """Whether an adapter with this config still waits for `calibrate`. Only strength ±1 claims to be calibrated."""
        by_hand = abs(self.strength) != 1 and not self.settings.rule_class.takes_away
        return "scale" in self._left_open and self.ceilings is None and not by_hand

    def check_scale(self) -> None:
        if self.lacks_scale():
            by_hand = "" if self.settings.rule_class.takes_away else ", or set the config's scale yourself"
            raise ValueError(
                "This vector is not calibrated, and as it comes from fit_icv it would wreck the model's output. "
                f"Call calibrate(tokenizer, prompts) on the steered model{by_hand}. from_demonstrations fits and "
                "calibrates in one call."
            )

    def check_variables(self, tokenizer: Tokenizer) -> None:
        """A new config meets its template only now. A fit has checked its own, and a saved one keeps working."""
        if self._read_from is None and self.recipe is None:
            refuse_unknown_variables(text_tokenizer(tokenizer), self.chat_template_kwargs)

    def belong_to(self, intervention: Intervention) -> None:
        """Forget how other tensors were fitted and what they measured, which a card would state of these."""
        digest = hashlib.sha256(repr(intervention.layers).encode() + intervention.to_bytes()).digest()
        if self._tensors_digest not in (None, digest):
            self.kl = self.recipe = None
        self._tensors_digest = digest

    def forget_measurements(self) -> None:
        for name in ("kl", *FINDINGS):
            setattr(self, name, None)

    def digest(self, intervention: Intervention, depth: int) -> str:
        """Changes with anything that changes what the adapter does."""
        return self.settings.digest(intervention, depth, b"" if self.gate is None else self.gate.to_bytes())

    def base(self) -> Base:
        """The model that this config was bound to."""
        return Base(**{name: getattr(self, name) for name in (*_NAMES, "architecture", "signature")})

    def to_dict(self) -> dict[str, Any]:
        """The contents of `config.json`. `to_diff_dict` gives the same."""
        stored = {"model_type": MODEL_TYPE, "format_version": FORMAT_VERSION, "kind": "steering"}
        stored |= {"weights": WEIGHTS_NAME, **self.settings.to_stored()}
        stored |= {name: getattr(self, name) for name in (*_NAMES, *_NOTES)}
        for name in ("base_model_name_or_path", "lora_name_or_path"):
            stored[name] = portable(getattr(self, name))
        for name in _MEASURED:
            value = getattr(self, name)
            stored[name] = value.model_dump(mode="json") if isinstance(value, Record) else value
        return stored if self.gate is None else stored | {"gate": self.gate.stored.model_dump(mode="json")}

    to_diff_dict = to_dict

    def to_stored(self) -> StoredSteering:
        """`to_dict`, checked as a reader will check it."""
        return StoredSteering.parse(self.to_dict(), "The steering config")

    @classmethod
    def from_stored(cls, stored: StoredSteering) -> Self:
        config = cls()
        config.settings = Settings.from_stored(dict(stored))
        for name in (*_NAMES, *_NOTES, *_MEASURED):
            setattr(config, name, getattr(stored, name))
        return config

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """For `AutoConfig`. Steering keywords override what is stored, and the rest are left for the base."""
        where = str(kwargs.pop("name_or_path", "The config"))
        stored = StoredSteering.parse(current_config(config_dict, ("steering",), where), where)
        config = cls.from_stored(stored)
        config._read_from = where, stored
        config.take_overrides(kwargs)
        return (config, kwargs) if kwargs.pop("return_unused_kwargs", False) else config

    def take_overrides(self, kwargs: dict[str, Any]) -> None:
        """Remove from `kwargs` those that name a setting or the base, and apply them."""
        for name in (*SETTING_NAMES, *_REVISIONS, *_REVISIONS.values(), "allow_other_model"):
            if name in kwargs:
                setattr(self, name, kwargs.pop(name))

    def was_read_from(self, where: str) -> bool:
        """Whether `AutoConfig` read this from that folder or repo."""
        return self._read_from is not None and self._read_from[0] == where

    def carried_onto(self, current: Self) -> Self:
        """The `current` config of the place that this was read from, with the changes made to this one since.

        An Auto class reads the config before the adapter is loaded, and a save can come between the two.
        """
        assert self._read_from is not None
        read = self.from_stored(self._read_from[1])._compared()
        for name, value in self._compared().items():
            if value != read[name]:
                setattr(current, name, value)
        current.allow_other_model = self.allow_other_model
        return current

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        """Always raises an error, because a config is useless without its vector. Save the steered model instead."""
        raise TypeError("A config is saved with its vector. Call save_pretrained on the steered model.")
