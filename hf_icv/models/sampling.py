"""Continue tokenized prompts reproducibly, whatever the tokenizer's padding and the model's defaults."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode

from hf_icv.models.core import Model, Tokenizer, generate, input_device, unwrap
from hf_icv.models.encoding import Encoded
from hf_icv.models.modes import evaluating
from hf_icv.models.tasks import task_of


class _OwnRandomness(TorchFunctionMode):
    """`generate` takes no generator, and other threads share the global one. A mode holds for one thread."""

    def __init__(self, seed: int) -> None:
        self.generator = cache(lambda device: torch.Generator(device).manual_seed(seed))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.multinomial:
            kwargs = {"generator": self.generator(args[0].device)} | (kwargs or {})
        return func(*args, **kwargs or {})


def continue_prompts(
    model: Model,
    prompts: Sequence[tuple[int, ...]],
    *,
    max_new_tokens: int,
    seed: int = 0,
    batch_size: int | None = None,
    **options: Any,
) -> list[Encoded]:
    """Each prompt with its continuation, up to and including the first end token.

    `options` go to `generate`. The global random state is neither read nor changed.
    """
    task, device, ends = task_of(model), input_device(model), end_tokens(model)
    side = "right" if task.has_encoder else "left"
    options = {"num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False} | options
    size = batch_size or 64
    texts = []
    with evaluating(model), _OwnRandomness(seed):
        for first in range(0, len(prompts), size):
            group = prompts[first : first + size]
            ids, mask = (_padded(rows, side, device) for rows in (group, [(1,) * len(prompt) for prompt in group]))
            inputs = task.prompt_inputs(ids, mask)
            output = generate(
                model,
                **inputs,
                max_new_tokens=max_new_tokens,
                max_length=None,
                pad_token_id=ends[0] if ends else 0,
                **options,
            )
            for prompt, new in zip(group, output[:, task.prompt_shape(inputs)[1] :].tolist(), strict=True):
                length = next((place + 1 for place, token in enumerate(new) if token in ends), len(new))
                texts.append(Encoded((*prompt, *new[:length]), len(prompt)))
    return texts


def _padded(rows: Sequence[tuple[int, ...]], side: str, device: torch.device) -> torch.Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side).to(device)


def end_tokens(model: Model) -> list[int]:
    """The tokens at which `generate` stops."""
    ends = unwrap(model).generation_config.eos_token_id
    return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)


def decoding(temperature: float) -> dict[str, Any]:
    """Options for `generate`: greedy at 0, and otherwise sampling among the 50 likeliest tokens."""
    if temperature == 0:
        return {"do_sample": False}
    return {"do_sample": True, "temperature": float(temperature), "top_k": 50, "top_p": 1.0}


def own_text(tokenizer: Tokenizer, text: Encoded) -> str:
    return str(tokenizer.decode(list(text.own), skip_special_tokens=True))
