"""Adapters that only add a constant vector, which is all that a bias or another runtime can do."""

from collections.abc import Iterable

from hf_icv.adapter.config import SteeringConfig
from hf_icv.models.layout import resolve_layers
from hf_icv.steering.vector import SteeringVector


def constant_shift(adapters: Iterable[tuple[SteeringConfig, SteeringVector]], purpose: str) -> SteeringVector:
    """What the adapters together add to each block's output, with strength and scale folded in."""
    shifts: list[SteeringVector] = []
    for config, vector in adapters:
        needed = {"rule": "add", "tokens": "all", "decay": None}
        changed = {name: value for name in needed if (value := getattr(config, name)) != needed[name]}
        if faults := [f"{name}={value!r}" for name, value in (changed | config.settings.later_changes()).items()]:
            raise ValueError(
                f"{purpose} can only add a constant vector, but this adapter has {' and '.join(faults)}. Fit it "
                "with --rule add --tokens all --decay none (in Python, rule='add', tokens='all', decay=None)."
            )
        directions, depth = vector.directions, config.base().signature.depth
        layers = config.layers_among(resolve_layers(directions, depth), depth)
        shifts.append(SteeringVector({layer: directions[layer] for layer in layers}) * (config.strength * config.scale))
    if not shifts:
        raise ValueError("No adapter is active. Choose one with set_adapter.")
    return sum(shifts[1:], shifts[0])
