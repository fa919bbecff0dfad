"""The release's steering, restated as plain hooks on a Llama. It is frozen, and never follows the library.

It does the same torch operations in the same order, so it gives the release's very bits on any CPU.
"""

import math
from functools import partial

import torch

from tests.release.stored import read_json, read_tensors


def length(tensor):
    return torch.linalg.vector_norm(tensor, dim=-1, keepdim=True)


def add(hidden, terms):
    for weight, direction in terms:
        hidden = torch.addcmul(hidden, weight, direction)
    return hidden


def keep_norm(hidden, terms):
    shifted = add(hidden, terms)
    return shifted * (length(hidden) / length(shifted).clamp_min(1e-20))


def turn(hidden, terms):
    scaled = []
    for weight, direction in terms:
        unit = direction / length(direction).clamp_min(1e-20)
        against = torch.relu(-weight.sign() * (hidden * unit).sum(dim=-1, keepdim=True))
        scaled.append((weight * (length(hidden) + against), unit))
    return keep_norm(hidden, scaled)


RULES = {"add": add, "norm": keep_norm, "mlp": turn}
REMAINING = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + torch.cos(math.pi * progress)) / 2,
    "step": lambda progress: (progress < 1).float(),
}


def decay_factor(step, schedule, floor, rate=None, steps=None):
    if schedule == "exponential":
        return torch.pow(rate, step.float()).clamp_min(floor)
    return floor + (1 - floor) * REMAINING[schedule]((step / steps).clamp_max(1))


class Adapter:
    """A saved adapter, read straight from its files, with a multiplier for all rows or for each."""

    def __init__(self, folder, multiplier):
        self.config = read_json(f"{folder}/config.json")
        tensors = read_tensors(f"{folder}/steering.safetensors")
        self.directions = {layer: tensors[f"directions.{layer}"].clone() for layer in self.config["layers"]}
        self.weight = multiplier * (self.config["strength"] * self.config["scale"])

    def lambdas(self, offsets):
        weight = self.weight[:, None]
        if self.config["decay"]:
            weight = weight * decay_factor(offsets.clamp_min(0), **self.config["decay"])
        if self.config["tokens"] == "generated":
            weight = weight * (offsets >= 0)
        return weight[..., None]


def hook(model, folders, steering_strength=1.0, adapter_names=None, prompt_length=None):
    """Steer `model` through one `forward` or `generate`, by the adapters that `folders` maps their names to."""
    adapters = []
    for name in sorted(folders):
        multiplier = torch.tensor(steering_strength, dtype=torch.float32).reshape(-1)
        if adapter_names is not None:
            multiplier = torch.tensor([row == name for row in adapter_names], dtype=torch.float32) * multiplier
        adapters.append(Adapter(folders[name], multiplier))
    (rule,) = {adapter.config["rule"] for adapter in adapters}
    offsets = torch.zeros(1, 1, dtype=torch.long)  # from the last prompt position
    seen = 0

    def locate(module, args, kwargs):
        nonlocal offsets, seen
        start, seen = seen, seen + kwargs["input_ids"].shape[1]
        offsets = torch.arange(start, seen) - (torch.tensor(prompt_length).reshape(-1, 1) - 1)

    def steer(layer, module, args, hidden):
        terms = [(one.lambdas(offsets), one.directions[layer]) for one in adapters if layer in one.directions]
        return RULES[rule](hidden.float(), terms).to(hidden.dtype) if terms else hidden

    if prompt_length is not None:
        model.register_forward_pre_hook(locate, with_kwargs=True)
    for layer, block in enumerate(model.model.layers):
        (block.mlp if rule == "mlp" else block).register_forward_hook(partial(steer, layer))
    return model
