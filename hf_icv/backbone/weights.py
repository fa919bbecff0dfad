"""Tell from a few of a model's numbers whether it has changed, and whether a folder holds it."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from huggingface_hub import constants
from huggingface_hub.errors import HFValidationError
from huggingface_hub.file_download import repo_folder_name
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from hf_icv.backbone.core import Core

_SAMPLES = 256
_NAME_PARTS = 4  # transformers changes how a checkpoint's names begin, and seldom how they end


def is_plain(weight: object) -> bool:
    """Whether its numbers can be read as they are: it is neither quantized nor offloaded."""
    if type(weight) is not nn.Parameter:
        return False
    return weight.is_floating_point() and weight.element_size() > 1 and not weight.is_meta


def has_peft_adapter(model: nn.Module) -> bool:
    """Whether any module holds a LoRA, an IA³ or another of peft's adapters."""
    return any(hasattr(type(module), "adapter_layer_names") for module in model.modules())


class Fingerprint(NamedTuple):
    """The shape of every parameter, and evenly spaced numbers from each plain one."""

    shapes: dict[str, torch.Size]
    samples: dict[str, Tensor]

    def changes_since(self, earlier: "Fingerprint") -> set[str]:
        """The names of the parameters that differ. A move to another device or dtype is no difference."""
        return {name for name, _ in self.shapes.items() ^ earlier.shapes.items()} | {
            name
            for name, values in self.samples.items()
            if name in earlier.samples
            and self.shapes[name] == earlier.shapes[name]
            and not torch.allclose(earlier.samples[name].to(values), values, rtol=0, atol=0, equal_nan=True)
        }


def fingerprint(core: Core) -> Fingerprint:
    weights = dict(core.named_parameters())
    samples = {name: _sample(weight) for name, weight in weights.items() if is_plain(weight)}
    return Fingerprint({name: weight.shape for name, weight in weights.items()}, samples)


def folders_of(name: str, revision: str | None = None) -> list[Path]:
    """The folder of that name, or else a Hub repo's commits in the default cache: `revision`, if that is there."""
    if Path(name).is_dir():
        return [Path(name)]
    try:
        repo = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
    except HFValidationError:
        return []
    commits = sorted(repo.glob("snapshots/*"))
    return [folder for folder in commits if folder.name == revision] or commits


def cached_commit(core: Core, repo_id: str) -> str | None:
    """A loaded model knows neither its commit nor its cache. So find the one cached commit that has its weights."""
    commits = [folder.name for folder in folders_of(repo_id) if weight_differences(core, folder) == []]
    return commits[0] if len(commits) == 1 else None


def weight_differences(core: Core, folder: Path) -> list[str] | None:
    """The weights that loading the folder would not bring back. `None` if it has none to compare with.

    transformers renames, fuses and splits some tensors as it loads them. So one with no namesake of its shape counts
    only if it is the embeddings or part of the head, and the folder has its numbers under no name.
    """
    weights = {name: weight for name, weight in core.named_parameters() if is_plain(weight)}
    stored = _read_samples(folder.glob("model*.safetensors"))
    names = {(_ending(name), shape) for shape, tensors in stored.items() for name in tensors}
    compared = {name for name, weight in weights.items() if (_ending(name), weight.shape) in names}
    if not compared:
        return None
    body = {id(weight) for weight in core.base_model.parameters()}
    with suppress(NotImplementedError):
        body -= {id(getattr(end(), "weight", None)) for end in (core.get_output_embeddings, core.get_input_embeddings)}
    return [
        name
        for name, weight in weights.items()
        if (name in compared or (id(weight) not in body and not _is_peft(name))) and not _is_among(weight, stored)
    ]


def holds_lora(core: Core, folder: Path) -> bool:
    """Whether the folder has the tensors of the model's active PEFT adapters, and the model has the folder's."""
    stored = _read_samples(folder.glob("adapter_model.safetensors"))
    if not stored:  # there is nothing to compare with, or nothing to load
        return (folder / "adapter_model.bin").exists() or folder.parent.name == "snapshots"
    layers = [module for module in core.modules() if hasattr(type(module), "adapter_layer_names")]
    active = {name for layer in layers for name in cast(Any, layer).active_adapters}
    live = {
        name: weight for name, weight in core.named_parameters() if active & {*name.split(".")} and is_plain(weight)
    }
    if any("lora_E" in name for name in live):  # AdaLoRA prunes its tensors as it saves them
        live = {name: weight for name, weight in live.items() if weight.shape in stored}
    saved = sum(".lora_A." in name for tensors in stored.values() for name in tensors)
    return all(_is_among(weight, stored) for weight in live.values()) and saved <= sum(
        ".lora_A." in name for name in live
    )


def _is_peft(name: str) -> bool:
    return re.search(r"lora_|modules_to_save|original_module", name) is not None


def _is_among(weight: Tensor, stored: Mapping[torch.Size, Mapping[str, Tensor]]) -> bool:
    sample = _sample(weight)
    return any(_is_loaded_from(sample, saved) for saved in stored.get(weight.shape, {}).values())


def _is_loaded_from(sample: Tensor, saved: Tensor) -> bool:
    """In any dtype, also by way of half precision."""
    return any(torch.equal(saved.to(dtype).to(sample), sample) for dtype in (saved.dtype, torch.bfloat16, torch.half))


def _read_samples(files: Iterable[Path]) -> dict[torch.Size, dict[str, Tensor]]:
    """By shape and name. The files are mapped, so only the samples are read."""
    samples: dict[torch.Size, dict[str, Tensor]] = defaultdict(dict)
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (it is no mapping)
                    if (tensor := file.get_tensor(name)).is_floating_point():
                        samples[tensor.shape][name] = _sample(tensor)
        except (OSError, SafetensorError):
            return {}
    return samples


def _sample(weight: Tensor) -> Tensor:
    return weight.detach().flatten()[:: math.ceil(weight.numel() / _SAMPLES) | 1].to("cpu", copy=True)


def _ending(name: str) -> str:
    return ".".join(name.replace(".base_layer", "").split(".")[-_NAME_PARTS:])
