"""The transformers model at the core of any wrappers."""

import inspect
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import torch
from torch import nn

if TYPE_CHECKING:  # it takes seconds to import
    from transformers import PreTrainedModel

Core: TypeAlias = "PreTrainedModel"
Model: TypeAlias = nn.Module
"""A transformers model, bare or inside PEFT, steering, compiled or data-parallel wrappers."""


def unwrap(model: Model) -> Core:
    """The transformers model inside any wrappers."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    if (compiled := getattr(model, "_orig_mod", None)) is not None:
        return unwrap(compiled)
    if (get_base_model := getattr(model, "get_base_model", None)) is not None:
        return unwrap(get_base_model())
    return cast(Core, model)


def generate(model: Model, **arguments: Any) -> Any:
    """`model.generate`, which each wrapper passes on or extends though `nn.Module` does not declare it."""
    return cast(Any, model).generate(**arguments)


def without_cache(core: Core) -> dict[str, bool]:
    """Arguments of `forward` that keep no cache. Some classifiers see to that themselves, and refuse to be told."""
    takes_it = core.can_generate() or "use_cache" in inspect.signature(core.forward).parameters
    return {"use_cache": False} if takes_it else {}


def input_device(model: Model) -> torch.device:
    """Where token ids go. An offloaded model's weights are on `meta`, and it moves its own inputs."""
    device: torch.device = next(model.parameters()).device
    return torch.device("cpu") if device.type == "meta" else device


def vocabulary_size(model: Model) -> int:
    return int(unwrap(model).config.get_text_config(decoder=True).vocab_size)


def require_head(model: Model, purpose: str) -> None:
    if not unwrap(model).can_generate():
        raise ValueError(
            f"{purpose} needs logits, but {type(unwrap(model)).__name__} has no language-model head. "
            "Load the model with an Auto class that generates, such as AutoModelForCausalLM."
        )


def refuse_steered(model: Model) -> None:
    if getattr(model, "has_active_enabled_adapter", False) and hasattr(model, "steering_config"):
        raise ValueError(
            "This model is steered, and what is fitted on steered activations would be saved as if it were for the "
            "plain model. Pass its get_base_model()."
        )
