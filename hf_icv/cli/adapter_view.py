"""What `hf-icv inspect` shows of adapters."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from hf_icv.adapter.config import SteeringConfig
from hf_icv.adapter.merge import applied_shift
from hf_icv.adapter.storage import read_adapter_or_probe
from hf_icv.cli.output import show, show_table
from hf_icv.extras import require
from hf_icv.interventions.base import VectorIntervention
from hf_icv.runtime.decay import spell_decay
from hf_icv.store.fetch import Source

_SHOWN = ("description", "base_model_name_or_path", "rule", "strength", "scale", "tokens", "kl")


def describe(ids: Sequence[str], revision: str | None) -> dict[str, Any]:
    """An adapter that is no vector has the shapes of its tensors in place of lengths, and no cosines."""
    configs, shifts, adapters = {}, {}, dict[str, Any]()
    for name in ids:
        config, intervention = read_adapter_or_probe(Source(name, revision=revision))
        if isinstance(intervention, VectorIntervention):
            configs[name], shifts[name] = config, applied_shift(config, intervention.vector).directions
            contents: dict[str, Any] = {"lengths": {layer: float(v.norm()) for layer, v in shifts[name].items()}}
        else:
            shapes = {key: list(tensor.shape[1:]) for key, tensor in intervention.tensors.items()}
            contents = {"blocks": intervention.layers, "tensors": shapes}
        adapters[name] = {"settings": _settings(config), **contents}
    cosines = [
        {"between": [first, second], **_cosines(shifts[first], shifts[second])}
        for first, second in combinations(shifts, 2)
        if _same_model(configs[first], configs[second])
    ]
    return {"adapters": adapters, "cosines": cosines}


def _settings(config: SteeringConfig) -> dict[str, Any]:
    recipe = config.recipe
    return {name: getattr(config, name) for name in _SHOWN} | {
        "decay": config.decay and spell_decay(config.decay),
        "gate": (gate := config.gate and config.gate.stored)
        and f"{gate.name}, from {gate.threshold:g}{', live' * gate.live}",
        "fitted by": recipe and f"{recipe.method}, on {recipe.examples} examples",
    }


def _same_model(first: SteeringConfig, second: SteeringConfig) -> bool:
    """Another model's activations have other axes, so a cosine would mean nothing."""
    one, other = first.base(), second.base()
    return (
        one.base_model_name_or_path == other.base_model_name_or_path
        and one.signature.hidden_size == other.signature.hidden_size
    )


def _cosines(first: Mapping[int, Tensor], second: Mapping[int, Tensor]) -> dict[str, Any]:
    """Over the blocks that both steer."""
    if not (shared := sorted(first.keys() & second.keys())):
        return {"overall": None, "blocks": {}}
    one, other = (torch.stack([shift[layer] for layer in shared]) for shift in (first, second))
    overall = float(cosine_similarity(one.flatten(), other.flatten(), dim=0))
    return {"overall": overall, "blocks": dict(zip(shared, cosine_similarity(one, other).tolist(), strict=True))}


def show_adapters(found: Mapping[str, Any]) -> None:
    adapters, lengths, cosines = found["adapters"], _lengths(found), found["cosines"]
    settings = [adapter["settings"] for adapter in adapters.values()]
    show_table(("Setting", *adapters), [(name, *(_cell(each[name]) for each in settings)) for name in settings[0]])
    for name, adapter in adapters.items():
        if name not in lengths:
            tensors = ", ".join(f"{key} {shape}" for key, shape in adapter["tensors"].items())
            show(f"{name} is not a vector, so it has no length or cosine. Blocks {adapter['blocks']} hold {tensors}.")
    if lengths:
        show("The length at each block, with strength and scale:")
        layers = sorted(set().union(*lengths.values()))
        show_table(("Block", *lengths), [(n, *(_cell(each.get(n)) for each in lengths.values())) for n in layers])
    if cosines:
        show("The cosine over the blocks that both steer:")
        show_table(("Adapter", "Adapter", "Cosine"), [(*pair["between"], _cell(pair["overall"])) for pair in cosines])
    if len(cosines) < len(lengths) * (len(lengths) - 1) / 2:
        show("Adapters of different base models have no cosine.")


def _lengths(found: Mapping[str, Any]) -> dict[str, dict[int, float]]:
    return {name: adapter["lengths"] for name, adapter in found["adapters"].items() if "lengths" in adapter}


def _cell(value: Any) -> str:
    return "–" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)


def draw(found: Mapping[str, Any], path: Path) -> None:
    if not (lengths := _lengths(found)):
        raise ValueError("--plot draws the lengths of vectors, and none of these adapters is one. Leave it out.")
    panels = {"Length": lengths}
    if cosines := {" and ".join(pair["between"]): pair["blocks"] for pair in found["cosines"] if pair["blocks"]}:
        panels["Cosine"] = cosines
    figure = require("matplotlib.figure", "plot", "Plotting").Figure((5.5 * len(panels), 4), layout="constrained")
    for axes, (title, lines) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        drawn = [axes.plot(list(line), list(line.values()), marker=".")[0] for line in lines.values()]
        axes.legend(drawn, [name.replace("$", r"\$") for name in lines], frameon=False, fontsize="small")
        axes.set(title=title, xlabel="Block", ylim=(-1, 1) if title == "Cosine" else (0, None))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)
