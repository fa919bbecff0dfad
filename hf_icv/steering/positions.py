"""Tell which positions a forward pass covers, from its arguments."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from hf_icv.models.hooks import evaluating
from hf_icv.models.layout import input_device, unwrap

_reports: WeakKeyDictionary[nn.Module, dict[bool, bool]] = WeakKeyDictionary()


def inputs_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    """The ids or embeddings given to `forward` or `generate`, which both start [rows, tokens]."""
    for value in (kwargs.get("inputs_embeds"), kwargs.get("input_ids"), kwargs.get("inputs"), *args[:1]):
        if isinstance(value, Tensor):
            return value
    return None


def positions_of(inputs: Tensor, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    """[1, tokens]: the column of each input token in the whole sequence, counting cached ones."""
    positions = torch.arange(inputs.shape[1], device=inputs.device)[None]
    # By what it can do, since the cache has three keywords and a different place in each signature.
    for value in (*args, *kwargs.values()):
        if value is not None and not isinstance(value, Tensor) and hasattr(value, "get_seq_length"):
            cached: int | Tensor = value.get_seq_length()
            return positions + (cached.to(inputs.device) if isinstance(cached, Tensor) else cached)
    return positions


def check_reports_positions(model: Any, use_cache: bool) -> None:
    core = unwrap(model)
    known = _reports.setdefault(core, {})
    if use_cache not in known:
        known[use_cache] = _reports_positions(model, core, use_cache)
    if not known[use_cache]:
        raise ValueError(
            f"{type(core).__name__} does not tell which position it is generating, so a decay and "
            f"tokens='generated' cannot follow it. {'Try use_cache=False, or steer' if use_cache else 'Steer'} "
            "all tokens with no decay."
        )


def _reports_positions(model: Any, core: nn.Module, use_cache: bool) -> bool:
    """Generate two tokens, to see whether `positions_of` follows this model's way of generating."""
    thread, ends = threading.get_ident(), []

    def record(module: nn.Module, args: Any, kwargs: Any) -> None:
        if threading.get_ident() == thread and (inputs := inputs_of(args, kwargs)) is not None:
            ends.append(int(positions_of(inputs, args, kwargs)[0, -1]))

    ids = torch.ones(1, 3, dtype=torch.long, device=input_device(core))
    with evaluating(model), core.register_forward_pre_hook(record, with_kwargs=True):
        model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            use_cache=use_cache,
            max_new_tokens=2,
            max_length=None,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            eos_token_id=None,
            stop_strings=None,
            prefill_chunk_size=None,
            prompt_lookup_num_tokens=None,
            disable_compile=True,
        )
    return ends == [2, 3]
