"""`Frame`: where each token of a forward pass stands, as read from the pass's arguments. λ depends on it alone."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from hf_icv.backbone.core import Model, generate, input_device, unwrap
from hf_icv.backbone.hooks import Feeder, hooked
from hf_icv.backbone.modes import evaluating
from hf_icv.backbone.tasks import Task

_reports: WeakKeyDictionary[nn.Module, dict[bool, bool]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Frame:
    """Both tensors broadcast to [rows, tokens]."""

    requests: Tensor
    """Which of the call's prompts each token belongs to."""
    offsets: Tensor
    """Each token's distance from the last token of its prompt: up to 0 within it, and t for new token t."""

    @classmethod
    def of_rows(cls, rows: int, prompts: int, offsets: Tensor) -> Self:
        """For a batch with one sequence a row. Beams and extra samples repeat each prompt in place."""
        return cls(torch.arange(rows, device=offsets.device)[:, None] * prompts // rows, offsets)

    @classmethod
    def of_one_request(cls, offsets: Tensor) -> Self:
        """For texts that are all steered alike, however they are padded or packed."""
        return cls(offsets.new_zeros(1, 1), offsets)


def positions_of(inputs: Tensor, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    """[1, tokens]: the column of each input token in the whole sequence, counting cached ones."""
    positions = torch.arange(inputs.shape[1], device=inputs.device)[None]
    # By what it can do, since the cache has three keywords and a different place in each signature.
    for value in (*args, *kwargs.values()):
        if value is not None and not isinstance(value, Tensor) and hasattr(value, "get_seq_length"):
            cached: int | Tensor = value.get_seq_length()
            return positions + (cached.to(inputs.device) if isinstance(cached, Tensor) else cached)
    return positions


def frame_of_generation(task: Task, prompts: int, width: int, positional: bool, args: Any, kwargs: Any) -> Frame:
    """The frame of one of `generate`'s passes, after prompts padded to `width`.

    Offsets are read only if `positional`, since some models do not report them.
    """
    inputs = task.tokens_of(args, kwargs)
    if inputs is None:
        raise ValueError("Cannot steer a forward pass that has neither input_ids nor inputs_embeds.")
    offsets = positions_of(inputs, args, kwargs) - (width - 1) if positional else all_prompt(inputs)
    return Frame.of_one_request(offsets) if prompts == 1 else Frame.of_rows(len(inputs), prompts, offsets)


def all_prompt(inputs: Tensor) -> Tensor:
    """Offsets under which every token counts as the end of the prompt."""
    return torch.zeros(1, 1, dtype=torch.long, device=inputs.device)


def check_reports_positions(model: Model, task: Task, use_cache: bool) -> None:
    """Refuse a model whose passes in `generate` cannot be placed. It is tried once for each model."""
    core = unwrap(model)
    known = _reports.setdefault(core, {})
    if use_cache not in known:
        known[use_cache] = _reports_positions(model, task, use_cache)
    if not known[use_cache]:
        raise ValueError(
            f"{type(core).__name__} does not tell which position it is generating, so a decay and "
            f"tokens='generated' cannot follow it. {'Try use_cache=False, or steer' if use_cache else 'Steer'} "
            "all tokens with no decay."
        )


def _reports_positions(model: Model, task: Task, use_cache: bool) -> bool:
    """Generate two tokens, to see whether `positions_of` follows this model's way of generating."""
    ends = []

    def record(args: Any, kwargs: Any) -> None:
        if (inputs := task.tokens_of(args, kwargs)) is not None:
            with suppress(ValueError):  # a cache of recurrent states may refuse to tell its length
                ends.append(int(positions_of(inputs, args, kwargs)[0, -1]))

    ids = torch.ones(1, 3, dtype=torch.long, device=input_device(model))
    prompt = task.prompt_inputs(ids, torch.ones_like(ids))
    with evaluating(model), hooked(Feeder(record), {}, unwrap(model)):
        generate(
            model,
            **prompt,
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
    width = task.prompt_shape(prompt)[1]
    return ends == [width - 1, width]
