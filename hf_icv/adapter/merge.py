"""Sum adapters into one, and fold a constant sum into a model's biases in a form that stock transformers loads."""

import copy
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from hf_icv.adapter.config import SteeringConfig
from hf_icv.backbone.core import Core, Model, unwrap
from hf_icv.backbone.identity import IF_MEANT
from hf_icv.backbone.layout import Layout, output_projection, resolve_layers
from hf_icv.interventions.base import Intervention, VectorIntervention
from hf_icv.interventions.low_rank import LowRank
from hf_icv.interventions.shifts import Add
from hf_icv.interventions.vector import SteeringVector
from hf_icv.runtime.settings import SETTING_NAMES

_FOLDED = {"strength": 1.0, "scale": 1.0, "layers": None}  # the settings that a vector can take in
MERGED = "merged_steering_vectors"
_KEEP = "Keep it as an adapter, or export it."
_AS_VECTOR = "To use the constant vector that it also holds, which does less well, set its config's rule to 'add'."


def as_vector(config: SteeringConfig, intervention: Intervention) -> tuple[SteeringConfig, Intervention]:
    """A low-rank adapter's constant vector in its place, and any other adapter as it is."""
    if not isinstance(intervention, LowRank):
        return config, intervention
    config = copy.deepcopy(config)
    config.rule = "add"
    return config, Add.of(intervention)


def constant_shift(adapters: Iterable[tuple[SteeringConfig, Intervention]], purpose: str) -> SteeringVector:
    """What the adapters together add to each block's output. Each must only add a constant vector."""
    shifts: list[SteeringVector] = []
    for config, intervention in adapters:
        if isinstance(intervention, LowRank):
            raise ValueError(f"{purpose} can only add a constant vector, and this adapter is low-rank. {_AS_VECTOR}")
        vector = intervention.constant_shift()
        needed = {"rule": config.rule if vector else None, "tokens": "all", "decay": None, "ceilings": None}
        faults = [f"{name}={value!r}" for name in needed if (value := getattr(config, name)) != needed[name]]
        if vector is None or faults:
            raise ValueError(
                f"{purpose} can only add a constant vector, but this adapter has {' and '.join(faults)}. Fit it "
                "with --rule add --tokens all --decay none (in Python, rule='add', tokens='all', decay=None)."
            )
        if config.gate is not None:
            raise ValueError(
                f"{purpose} would steer every prompt, but this adapter has a gate for {config.gate.stored.name!r}. "
                "Keep it as an adapter, or remove the gate with set_gate(None)."
            )
        shifts.append(applied_shift(config, vector))
    if not shifts:
        raise ValueError("No adapter is active. Choose one with set_adapter.")
    return sum(shifts[1:], shifts[0])


def weighted_sum(
    adapters: Sequence[tuple[SteeringConfig, Intervention]], names: Sequence[str], weights: Sequence[float]
) -> tuple[SteeringConfig, SteeringVector]:
    """One adapter that does what these do together at the strengths in `weights`."""
    configs = [config for config, _ in adapters]
    instead = "To use them together, pass steering_strength={name: weight, ...} to a call."
    if any(config.gate != configs[0].gate for config in configs):
        raise ValueError(f"Adapters that are summed must share their gate, or have none. {instead}")
    for setting in (name for name in SETTING_NAMES if name not in _FOLDED):
        values = [getattr(config, setting) for config in configs]
        if any(value != values[0] for value in values):
            found = dict(zip(names, values, strict=True))
            raise ValueError(
                f"Adapters that are summed must share a rule, tokens and decay, but their {setting} is {found}. "
                + instead
            )
    shifts = []
    for (config, intervention), weight in zip(adapters, weights, strict=True):
        if isinstance(intervention, LowRank):
            raise ValueError(f"Only vectors can be summed, and these adapters are low-rank. {instead} {_AS_VECTOR}")
        if not (isinstance(intervention, VectorIntervention) and intervention.uses_length):
            raise ValueError(
                f"rule={config.rule!r} ignores a vector's length, so no sum can stand for its adapters. {instead}"
            )
        shifts.append(applied_shift(config, intervention.vector) * float(weight))
    config = copy.deepcopy(configs[0])
    config.settings = replace(config.settings, **_FOLDED)  # type: ignore[arg-type]
    config.description = config.recipe = None
    config.forget_measurements()
    return config, sum(shifts[1:], shifts[0])


def applied_shift(config: SteeringConfig, vector: SteeringVector) -> SteeringVector:
    """The vector at the blocks that are steered, with strength and scale folded in."""
    config.check_scale()
    directions, depth = vector.directions, config.base().signature.depth
    layers = config.settings.layers_among(resolve_layers(directions, depth), depth)
    return SteeringVector({layer: directions[layer] for layer in layers}) * float(config.strength * config.scale)


def note_merged(model: Model, merged: Iterable[Intervention]) -> None:
    """In the model's config, so that the note is saved with it. Its weights look like those of any fine-tune."""
    config = unwrap(model).config
    setattr(config, MERGED, [*getattr(config, MERGED, ()), *map(_digest, merged)])


def refuse_merged(model: Model, intervention: Intervention) -> None:
    if _digest(intervention) in getattr(unwrap(model).config, MERGED, ()):
        raise ValueError(
            f"This vector has been merged into this model, so it would act twice. Use the model as it is. {IF_MEANT}"
        )


def _digest(intervention: Intervention) -> str:
    return hashlib.sha256(intervention.to_bytes()).hexdigest()[:16]


def plain_core(model: Model) -> Core:
    """The model, if its weights can be changed in place."""
    if model is not (core := unwrap(model)) or any("lora_" in name for name, _ in model.named_parameters()):
        raise ValueError("The base has a LoRA or another wrapper. Merge or remove that first, and wrap the result.")
    if getattr(model, "is_quantized", False) or any(weight.is_meta for weight in model.parameters()):
        raise ValueError("The base is quantized or offloaded. Load it whole and unquantized to merge into it.")
    return core


def fold_into_biases(model: Model, layout: Layout, shifts: Mapping[int, Tensor]) -> None:
    """Every check comes before the first change, so a refusal leaves the model as it was."""
    core = plain_core(model)
    names = {layer: output_projection(core, layout, layer, "no bias") for layer in shifts}
    flag, added = _bias_setting(core, {f"{name}.bias" for name in names.values()})

    if flag is not None:
        setattr(core.config.get_text_config(decoder=True), flag, True)
    for key, shape in added.items():
        module = model.get_submodule(key.removesuffix(".bias"))
        weight = module.get_parameter("weight")
        module.bias = nn.Parameter(weight.new_zeros(shape), requires_grad=weight.requires_grad)
    with torch.no_grad():
        for layer, name in names.items():
            bias = model.get_parameter(f"{name}.bias")
            bias.copy_(bias.float() + shifts[layer].to(bias.device))


def _bias_setting(model: Core, wanted: set[str]) -> tuple[str | None, dict[str, torch.Size]]:
    """The config flag to switch on, if any, for a reloaded model to have these biases, and all that it adds."""
    own = model.state_dict().keys()
    settings = model.config.get_text_config(decoder=True).to_dict()
    for flag in [None, *(name for name, value in settings.items() if "bias" in name and value is False)]:
        config = copy.deepcopy(model.config)
        if flag is not None:
            setattr(config.get_text_config(decoder=True), flag, True)
        with torch.device("meta"):
            reloaded = type(model)(config).state_dict()
        added = {key: value.shape for key, value in reloaded.items() if key not in own}
        if wanted <= reloaded.keys() and all(key.endswith(".bias") for key in added):
            return flag, added
    raise ValueError(
        f"{type(model).__name__} has no MLP output bias that a saved config can bring back, so a reloaded "
        f"model would lose the steering. {_KEEP}"
    )
