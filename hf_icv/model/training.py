"""Let `Trainer` and TRL train a steered model's vectors, save them as the adapter, and resume from them.

They do so for a `PeftModel` alone, and write any other wrapper's base weights. So a trainable model becomes one.
"""

import os
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from hf_icv.adapter.adapters import AdapterSet
from hf_icv.adapter.reloading import config_to_save
from hf_icv.adapter.storage import read_adapter
from hf_icv.backbone.core import unwrap
from hf_icv.backbone.identity import check_same_model
from hf_icv.interventions.base import Intervention
from hf_icv.model.foreign import PEFT_METHODS, PEFT_PROPERTIES
from hf_icv.store.fetch import Source
from hf_icv.store.format import CONFIG_NAME


class Trainable:
    """What a trainable model does differently. It goes before the model's own class."""

    _weights_name = "adapter_model.safetensors"  # `Trainer` resumes from a file of this name

    _can_be_saved = False
    steering: AdapterSet
    base_model: nn.Module

    def get_base_model(self) -> nn.Module:
        """Inside a LoRA's wrapper too, since trainers read its signature and replace its `forward`."""
        return unwrap(self.base_model)

    def train(self, mode: bool = True) -> Any:
        """Refuse at the start what a checkpoint would refuse later."""
        adapters = self.steering.snapshot.adapters.values()
        names_base = any(adapter.config.base_model_name_or_path for adapter in adapters)
        if mode and names_base and any(weight.requires_grad for weight in self.base_model.parameters()):
            raise ValueError(
                "Part of the base requires a gradient, and a checkpoint holds the vectors alone. Freeze the base. Or "
                "set the config's base_model_name_or_path to None, and save the base yourself."
            )
        if mode and not self._can_be_saved:
            for adapter in adapters:
                config_to_save(adapter, self.base_model)
            self._can_be_saved = True
        return super().train(mode)  # type: ignore[misc]

    def set_adapter(self, adapter_name: Any, *, inference_mode: bool = False) -> None:
        super().set_adapter(adapter_name)  # type: ignore[misc]
        snapshot = self.steering.snapshot
        for name, adapter in snapshot.adapters.items():
            adapter.set_requires_grad(name in snapshot.active and not inference_mode)

    def delete_adapter(self, adapter_name: Any) -> None:
        before = self.steering.snapshot.active
        super().delete_adapter(adapter_name)  # type: ignore[misc]
        if not set(after := self.steering.snapshot.active) <= set(before):
            self.set_adapter(after)

    def load_adapter(
        self, model_id: str | os.PathLike[str], adapter_name: str, is_trainable: bool = False, **options: Any
    ) -> None:
        """An adapter that is there already takes the saved vector in place, so that an optimiser keeps hold of it."""
        snapshot = self.steering.snapshot
        subfolders = {name for name in snapshot.adapters if Path(model_id, name, CONFIG_NAME).is_file()}
        if subfolders and adapter_name == "default":  # as `Trainer` calls whichever is in a checkpoint itself
            adapter_name = snapshot.main
        if adapter_name not in snapshot.adapters:
            super().load_adapter(model_id, adapter_name, is_trainable, **options)  # type: ignore[misc]
            return
        if subfolders and len(snapshot.active) > 1:
            raise ValueError(
                f"Trainer restores only the first of the active adapters {list(snapshot.active)} from a checkpoint. "
                "Keep one active while you train. add_weighted_adapter makes one of several."
            )
        allowed = options.pop("allow_other_model", snapshot[adapter_name].config.allow_other_model)
        source = Source(Path(model_id, adapter_name) if adapter_name in subfolders else model_id, **options)
        adapter, (config, saved) = snapshot[adapter_name], read_adapter(source)
        check_same_model(config.base(), adapter.config.base(), "adapter", allow_other=allowed)
        if _shapes(saved) != _shapes(adapter.intervention):
            raise ValueError(
                f"{source} holds other tensors, for layers {saved.layers}, which cannot replace those of "
                f"{adapter_name!r}, for layers {adapter.layers}. Choose another name."
            )
        adapter.take(saved)
        adapter.config.settings, adapter.config.gate = config.settings, config.gate

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Its class is made on demand, so pickle cannot find it by name."""
        return _blank, (type(self).__bases__[1],), vars(self)


def _shapes(intervention: Intervention) -> dict[str, Any]:
    return {name: tensor.shape for name, tensor in intervention.state_dict().items()}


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
