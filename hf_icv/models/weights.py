"""Tell from a few of a model's numbers whether it has changed, and which cached commit it came from."""

import math
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from hf_icv.models.core import Core

_SAMPLES = 256
_NAME_PARTS = 4  # transformers changes how a checkpoint's names begin, and seldom how they end


def is_plain(weight: nn.Parameter) -> bool:
    """Whether its numbers can be read as they are: it is neither quantized nor offloaded."""
    wide = weight.is_floating_point() and weight.element_size() > 1
    return type(weight) is nn.Parameter and wide and not weight.is_meta


def has_peft_adapter(model: nn.Module) -> bool:
    """Whether any module holds a LoRA, an IA³ or another of peft's adapters."""
    return any(hasattr(type(module), "adapter_layer_names") for module in model.modules())


class Fingerprint(NamedTuple):
    """The shape of every parameter, and evenly spaced numbers from each plain one."""

    shapes: dict[str, torch.Size]
    samples: dict[str, Tensor]

    def differs_from(self, earlier: "Fingerprint") -> bool:
        """A move to another device or dtype is no difference."""
        return self.shapes != earlier.shapes or not all(
            torch.allclose(earlier.samples[name].to(values), values, rtol=0, atol=0, equal_nan=True)
            for name, values in self.samples.items()
            if name in earlier.samples
        )


def fingerprint(core: Core) -> Fingerprint:
    weights = dict(core.named_parameters())
    samples = {
        name: weight.detach().flatten()[:: math.ceil(weight.numel() / _SAMPLES) | 1].to("cpu", copy=True)
        for name, weight in weights.items()
        if is_plain(weight)
    }
    return Fingerprint({name: weight.shape for name, weight in weights.items()}, samples)


def cached_commit(core: Core, repo_id: str) -> str | None:
    """A loaded model knows neither its commit nor its cache. So find the one cached commit that has its weights."""
    repo = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo_id, repo_type="model"))
    weights = defaultdict(list)
    for name, weight in core.named_parameters():
        if is_plain(weight) and weight.ndim:
            weights[_ending(name), tuple(weight.shape)].append(weight.detach())
    try:
        commits = [folder.name for folder in repo.glob("snapshots/*") if _holds(folder, weights)]
    except (OSError, SafetensorError):
        return None
    return commits[0] if len(commits) == 1 else None


def _holds(snapshot: Path, weights: dict[tuple[str, tuple[int, ...]], list[Tensor]]) -> bool:
    """Whether some of its tensors have a namesake among the weights, and all that do begin with the same numbers."""
    agreements = []
    for path in snapshot.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (it is no mapping)
                stored = file.get_slice(name)
                if namesakes := weights.get((_ending(name), tuple(stored.get_shape()))):
                    start = stored[:8]
                    agreements.append(any(torch.equal(start.to(weight), weight[:8]) for weight in namesakes))
    return bool(agreements) and all(agreements)


def _ending(name: str) -> str:
    return ".".join(name.replace(".base_layer", "").split(".")[-_NAME_PARTS:])
