"""Read the steering options of one `forward` or `generate` call."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from hf_icv.steering.decay import LambdaDecay
from hf_icv.steering.positions import inputs_of

BASE = "__base__"

Strength: TypeAlias = float | Sequence[float] | Tensor

_PIPELINE = "In a pipeline, set batch_size to the number of prompts, since it gives every batch the whole list."


def per_prompt_strength(strength: Strength, prompts: int, device: torch.device) -> Tensor:
    """[1] for one number, and [prompts] for one each."""
    try:
        values = torch.as_tensor(strength, dtype=torch.float32, device=device)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"steering_strength must be a number, or one per prompt, not {strength!r}.") from None
    if values.ndim > 0 and values.shape != (prompts,):
        raise ValueError(
            f"steering_strength has shape {list(values.shape)} for a batch of {prompts}. "
            f"Give one number, or one per prompt. {_PIPELINE}"
        )
    if not torch.compiler.is_compiling() and not values.isfinite().all():
        raise ValueError(f"steering_strength must be finite, but it is {strength}. Use a number such as 1.0.")
    return values.reshape(-1)


def rows_by_adapter(
    names: Sequence[str], known: Collection[str], prompts: int, device: torch.device
) -> dict[str, Tensor]:
    """For each adapter that is named, 1 for its prompts and 0 for the others."""
    if isinstance(names, str) or len(names) != prompts:
        raise ValueError(f"adapter_names must list one name per prompt ({prompts}), but is {names!r}. {_PIPELINE}")
    for name in names:
        if name != BASE and name not in known:
            raise ValueError(f"There is no adapter {name!r}. Choose from {[*known, BASE]}.")
    return {
        adapter: torch.tensor([name == adapter for name in names], dtype=torch.float32, device=device)
        for adapter in known
        if adapter in names
    }


def take_decay(kwargs: dict[str, Any]) -> LambdaDecay | None:
    """Remove the decay from `logits_processor`, without changing the caller's list."""
    processors = kwargs.get("logits_processor")
    if processors is None:
        return None
    if isinstance(processors, LambdaDecay):
        processors = [processors]
    decays = [processor for processor in processors if isinstance(processor, LambdaDecay)]
    if len(decays) > 1:
        raise ValueError(f"logits_processor holds {len(decays)} decays. Give one, or subclass LambdaDecay.")
    kwargs["logits_processor"] = [processor for processor in processors if not isinstance(processor, LambdaDecay)]
    return decays[0] if decays else None


def prompt_shape(kwargs: Mapping[str, Any]) -> tuple[int, int]:
    """The number of prompts and their padded width, counting tokens that a carried-over cache holds."""
    inputs, mask = inputs_of((), kwargs), kwargs.get("attention_mask")
    if inputs is None:
        return 1, 1  # generation starts from the BOS token
    if inputs.ndim < 2:
        raise ValueError(f"The input has shape {list(inputs.shape)}, not [prompts, tokens]. Add a batch dimension.")
    return len(inputs), mask.shape[1] if isinstance(mask, Tensor) and mask.ndim == 2 else inputs.shape[1]


def generation_setting(name: str, kwargs: Mapping[str, Any], model: Any) -> Any:
    """A setting as `generate` will resolve it: the keyword, the config given, or the model's own."""
    if name in kwargs:
        return kwargs[name]
    given = getattr(kwargs.get("generation_config"), name, None)
    return getattr(model.generation_config, name, None) if given is None else given


def refuse_unsteerable(kwargs: Mapping[str, Any], model: Any, positional: bool) -> None:
    def setting(name: str) -> Any:
        return generation_setting(name, kwargs, model)

    if setting("steering_strength") is not None:
        raise ValueError("steering_strength does nothing in a GenerationConfig. Pass it to generate itself.")
    if setting("cache_implementation") == "paged":
        raise ValueError(
            "cache_implementation='paged' generates in a thread of its own, where the output would not be "
            "steered. Use the default or the static cache."
        )
    if setting("guidance_scale") not in (None, 1):
        raise ValueError(
            "guidance_scale runs a second sequence with positions of its own, which steering cannot follow. "
            "Leave it out, and use steering_strength for a stronger effect."
        )
    if positional and setting("token_healing"):
        raise ValueError(
            "token_healing changes the prompt's length, which a decay and tokens='generated' count from. "
            "Call heal_tokens on the prompt first."
        )
