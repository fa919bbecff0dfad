"""Read the arguments of `generate`, and refuse the ways of generating that steering cannot follow."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_icv.backbone.core import Model, input_device, unwrap
from hf_icv.backbone.tasks import Task
from hf_icv.runtime.decay import LambdaDecay
from hf_icv.runtime.frame import check_reports_positions

OVERFLOW = (
    "The steered model's logits are not finite: its activations overflowed float16. Lower the strength, or load the "
    "model with dtype=torch.bfloat16 or torch.float32."
)
_BY_POSITION = ("inputs", "generation_config", "logits_processor", "stopping_criteria")
_DRAFTING = ("assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "use_mtp")
_OTHER_STARTS = ("cache_params", "prefill_chunk_size", "token_healing", "custom_generate")


def by_name(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All of `generate`'s arguments as keywords."""
    if len(args) > len(_BY_POSITION):
        raise TypeError(f"generate takes only {_BY_POSITION} by position. Name the other arguments.")
    return dict(**dict(zip(_BY_POSITION, args, strict=False)), **kwargs)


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


def generation_setting(model: Model, kwargs: Mapping[str, Any], name: str) -> Any:
    """As `generate` will resolve it: the keyword, the config given, or the model's own."""
    if name in kwargs:
        return kwargs[name]
    given = getattr(kwargs.get("generation_config"), name, None)
    return getattr(unwrap(model).generation_config, name, None) if given is None else given


def refuse_unsteerable(kwargs: Mapping[str, Any], model: Model, task: Task, positional: bool) -> None:
    """`positional` says whether λ depends on a token's position, which asks more of the model."""
    setting = partial(generation_setting, model, kwargs)
    if setting("steering_strength") is not None:
        raise ValueError("steering_strength does nothing in a GenerationConfig. Pass it to generate itself.")
    if setting("cache_implementation") == "paged":
        raise ValueError(
            "cache_implementation='paged' generates in a thread of its own, where the output would not be "
            "steered. Use generate_batch, or the default or the static cache."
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
    if positional:
        check_reports_positions(model, task, use_cache=setting("use_cache") is not False or "inputs_embeds" in kwargs)


def starts_with_whole_prompts(kwargs: Mapping[str, Any], model: Model) -> bool:
    """Whether the first pass will hold the prompts as they were given, and nothing else."""
    if getattr(model, "peft_config", None):  # which may put tokens of its own first
        return False
    if any(hasattr(value, "get_seq_length") for value in kwargs.values()):  # a cache, under any of its keywords
        return False
    settings = (generation_setting(model, kwargs, name) for name in (*_DRAFTING, *_OTHER_STARTS))
    return all(each is None or each is False for each in settings)


def samples_of_each_prompt(kwargs: Mapping[str, Any], model: Model) -> int:
    """For a live gate, which needs each row to keep its place and each token that was fed to stay."""
    setting = partial(generation_setting, model, kwargs)
    if (setting("num_beams") or 1) > 1 or any(setting(name) for name in _DRAFTING):
        raise ValueError("A live gate cannot follow beam search or assisted decoding. Set the gate with live=False.")
    return setting("num_return_sequences") or 1


def may_overflow(model: Model) -> bool:
    """Whether the model computes in float16. The other dtypes hold any strength that is taken."""
    device = input_device(model).type
    casts = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16
    return casts or unwrap(model).dtype == torch.float16


def watch_for_overflow(kwargs: dict[str, Any], model: Model, prompts: int) -> None:
    """Put a check first among the logits processors. Sampling from NaN would give any token."""
    if may_overflow(model):
        kwargs["logits_processor"] = [partial(_refuse_overflow, prompts), *(kwargs.get("logits_processor") or ())]


def check_output(output: Any, model: Model) -> None:
    """The same for one forward pass."""
    found = getattr(output, "logits", getattr(output, "last_hidden_state", None))
    if found is not None and may_overflow(model) and found.isnan().any():
        raise ValueError(OVERFLOW)


def _refuse_overflow(prompts: int, input_ids: Tensor, scores: Tensor) -> Tensor:
    if not (finite := scores < torch.inf).all():
        rows = (~finite.all(dim=1)).nonzero()[:, 0] * prompts // len(scores)
        raise ValueError(f"In rows {rows.unique().tolist()}: {OVERFLOW}")
    return scores
