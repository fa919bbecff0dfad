"""Sums of adapters' shifts: for a new adapter, a bias or another runtime."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace

from hf_icv.adapter.adapters import Roster
from hf_icv.adapter.config import SteeringConfig
from hf_icv.models.layout import resolve_layers
from hf_icv.steering.rules import RULES
from hf_icv.steering.settings import SETTING_NAMES
from hf_icv.steering.vector import SteeringVector

_FOLDED = {"strength": 1.0, "scale": 1.0, "layers": None}  # the settings that a vector can take in


def constant_shift(adapters: Iterable[tuple[SteeringConfig, SteeringVector]], purpose: str) -> SteeringVector:
    """What the adapters together add to each block's output. Each must only add a constant vector."""
    shifts: list[SteeringVector] = []
    for config, vector in adapters:
        needed = {"rule": "add", "tokens": "all", "decay": None}
        changed = {name: value for name in needed if (value := getattr(config, name)) != needed[name]}
        if faults := [f"{name}={value!r}" for name, value in (changed | config.settings.later_changes()).items()]:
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
    roster: Roster, names: Sequence[str], weights: Sequence[float]
) -> tuple[SteeringConfig, SteeringVector]:
    """One adapter that does what the named ones do together at these strengths."""
    if isinstance(names, str) or not names or len(names) != len(weights):
        raise ValueError(f"Give a list of adapters and one weight for each, not {names!r} and {weights!r}.")
    configs = [roster[name].config for name in names]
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
    if not RULES[rule := configs[0].rule].uses_length:
        raise ValueError(f"rule={rule!r} ignores a vector's length, so no sum can stand for its adapters. {instead}")
    shifts = [
        applied_shift(roster[name].config, roster[name].vector) * float(w)
        for name, w in zip(names, weights, strict=True)
    ]
    config = copy.deepcopy(configs[0])
    config.settings = replace(config.settings, **_FOLDED)  # type: ignore[arg-type]
    config.description = config.kl = config.recipe = config.evaluation = None
    return config, sum(shifts[1:], shifts[0])


def applied_shift(config: SteeringConfig, vector: SteeringVector) -> SteeringVector:
    """The vector at the blocks that are steered, with strength and scale folded in."""
    config.check_scale()
    directions, depth = vector.directions, config.base().signature.depth
    layers = config.layers_among(resolve_layers(directions, depth), depth)
    return SteeringVector({layer: directions[layer] for layer in layers}) * float(config.strength * config.scale)
