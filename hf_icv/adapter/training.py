"""Let `Trainer` and TRL train a steered model's vectors, save them as the adapter, and resume from them.

They do so for a `PeftModel` alone, and write any other wrapper's base weights. So a trainable model becomes one.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hf_icv.adapter.adapters import AdapterSet
from hf_icv.adapter.foreign import PEFT_METHODS, PEFT_PROPERTIES
from hf_icv.adapter.storage import read_adapter, save_artifacts, to_artifacts
from hf_icv.hub.fetch import Source
from hf_icv.hub.format import CONFIG_NAME

_WEIGHTS = "adapter_model.safetensors"  # `Trainer` resumes from a file of this name, and copies it to the Hub


class Trainable:
    """What a trainable model does differently. It goes before the model's own class."""

    steering: AdapterSet
    base_model: nn.Module

    def set_adapter(self, names: str | Sequence[str], inference_mode: bool = False) -> None:
        super().set_adapter(names)  # type: ignore[misc]
        roster = self.steering.roster
        for name, adapter in roster.adapters.items():
            adapter.set_requires_grad(name in roster.active and not inference_mode)

    def load_adapter(
        self, model_id: str | os.PathLike[str], adapter_name: str, is_trainable: bool = False, **options: Any
    ) -> None:
        """An adapter that is there already takes the saved vector in place, so that an optimiser keeps hold of it."""
        if adapter_name not in self.steering.roster.adapters:
            return super().load_adapter(model_id, adapter_name, is_trainable, **options)  # type: ignore[misc,no-any-return]
        own_folder = Path(model_id, adapter_name)  # for the best checkpoint, `Trainer` names only the one above it
        source = Source(own_folder if (own_folder / CONFIG_NAME).is_file() else model_id, **options)
        adapter, (config, vector) = self.steering.roster[adapter_name], read_adapter(source)
        saved = torch.stack(list(vector.directions.values()))
        if list(vector.directions) != adapter.layers or saved.shape != adapter.directions.shape:
            raise ValueError(f"{source} holds {vector}, which cannot replace {adapter.vector}. Choose another name.")
        with torch.no_grad():
            adapter.directions.copy_(saved)
        adapter.config.settings = config.settings

    def save_pretrained(
        self,
        folder: str | os.PathLike[str],
        *,
        selected_adapters: Sequence[str] | None = None,
        safe_serialization: bool = True,
        is_main_process: bool = True,
        state_dict: Any = None,
    ) -> None:
        if state_dict is not None:
            raise NotImplementedError("Training under FSDP or DeepSpeed is not supported. Use one process, or DDP.")
        if not safe_serialization:
            raise ValueError("hf_icv writes safetensors alone, and no pickle. Leave safe_serialization out.")
        roster = self.steering.roster
        artifacts = to_artifacts(roster, selected_adapters, self.base_model)
        # Of several, `Trainer` takes the one in the folder itself for "default". So any other goes in its own too.
        misnamed = len(roster.adapters) > 1 and "default" not in roster.adapters and "" in artifacts
        if misnamed:
            artifacts[next(iter(roster.adapters))] = artifacts[""]
        for place, artifact in artifacts.items():
            if place or not misnamed:
                artifacts[place] = replace(artifact, header=artifact.header.model_copy(update={"weights": _WEIGHTS}))
        if is_main_process:
            save_artifacts(artifacts, folder)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Its class is made on demand, so pickle cannot find it by name."""
        return _blank, (type(self).__bases__[1],), vars(self)


def make_trainable(steered: Any) -> None:
    """Freeze the base, and give the model its trainable class."""
    if not isinstance(steered, Trainable):
        steered.base_model.requires_grad_(False)
        steered.__class__ = _trainable(steered.__class__)


@cache
def _trainable(kind: type) -> type:
    from peft import PeftModel  # slow to import

    def hidden(self: Any) -> Any:
        raise AttributeError  # which leaves the name to the steered model's `__getattr__`

    inherited = dict.fromkeys((*PEFT_PROPERTIES, *PEFT_METHODS, "generate"), property(hidden))
    return type(
        kind.__name__, (Trainable, kind, PeftModel), {n: v for n, v in inherited.items() if not hasattr(kind, n)}
    )


def _blank(kind: type) -> object:
    return object.__new__(_trainable(kind))
