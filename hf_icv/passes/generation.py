"""Continue tokenized prompts reproducibly, whatever the tokenizer's padding and the model's defaults."""

from collections import ChainMap
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode

from hf_icv.backbone.batches import Row, additive_mask, collate, packed_rows
from hf_icv.backbone.core import Model, generate, input_device, unwrap
from hf_icv.backbone.modes import evaluating
from hf_icv.backbone.tasks import task_of
from hf_icv.backbone.workers import ALONE, Workers
from hf_icv.passes.runner import Runner
from hf_icv.progress import progress
from hf_icv.tokens.encoding import Encoded
from hf_icv.tokens.tokenizing import Tokenizer

_ROW_TEXTS = 80
_ROW_TOKENS = 2200  # beyond the longest prompt. Every token attends over the whole row, so a longer one costs more.
_LONGEST_PACKED = 3072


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


def continue_greedily(
    runner: Runner,
    prompts: Sequence[tuple[int, ...]],
    new_tokens: int | Sequence[int],
    what: str | None,
    workers: Workers = ALONE,
) -> list[Encoded]:
    """Each prompt with its likeliest continuation, up to and including an end token, or up to its `new_tokens`.

    What the prompts share is computed once, and each is dropped from the batch as soon as it ends. `what` names the
    progress bar, if there is to be one.
    """
    texts = [Encoded(prompt, len(prompt)) for prompt in prompts]
    runner.check_vocabulary(texts)
    limits = [new_tokens] * len(texts) if isinstance(new_tokens, int) else new_tokens
    longest = max(map(len, prompts))
    rows = packed_rows(texts, longest + _ROW_TOKENS, min(runner.batch_size or _ROW_TEXTS, _ROW_TEXTS))
    # Only `generate` tells a steered model where the prompt ends, which a decay needs.
    decays = any(config.decay for config in getattr(runner.model, "steering_config", {}).values())
    may_pack = longest <= _LONGEST_PACKED and not decays and runner.layout.task.packs
    # The row with the longest prompt goes first, as the trial for the others. Whole rows are shared out, so that a
    # reply is computed in the same company however many processes there are.
    own = sorted(rows, key=lambda row: -max(map(len, row.columns.values())))[workers.rank :: workers.count]

    def write() -> dict[int, Encoded]:
        written: dict[int, Encoded] = {}
        packs = may_pack
        with (
            evaluating(runner.model),
            progress(total=sum(len(row.columns) for row in own), desc=what, unit="reply") as bar,
        ):
            for row in own:
                members, most = [texts[index] for index in row.columns], [limits[index] for index in row.columns]
                done = _try_packed(runner, row, members, most, check=not written) if packs else None
                packs = done is not None
                written |= zip(row.columns, done or _continue_padded(runner, members, most), strict=True)
                bar.update(len(members))
        return written

    found = ChainMap(*workers.gather(write))
    return [found[index] for index in range(len(texts))]


def _continue_padded(runner: Runner, texts: Sequence[Encoded], limits: Sequence[int]) -> list[Encoded]:
    size = max(1, 8 * runner.budget // max(len(text.ids) for text in texts))
    greedily = partial(continue_prompts, runner.model, batch_size=size, do_sample=False, repetition_penalty=1.0)
    written: dict[int, Encoded] = {}
    for limit in set(limits):
        prompts = {place: text.ids for place, text in enumerate(texts) if limits[place] == limit}
        written |= zip(prompts, greedily(list(prompts.values()), max_new_tokens=limit), strict=True)
    return [written[place] for place in range(len(texts))]


def _try_packed(
    runner: Runner, row: Row, texts: list[Encoded], limits: Sequence[int], *, check: bool
) -> list[Encoded] | None:
    """`None` if the model refuses a tree, or under `check` if its last logits are not those of a plain pass."""
    try:
        done, logits = _packed(runner, row, texts, limits)
        # Check the two texts that are likeliest to exceed a sliding window: the longest, and the last to end.
        worst = {max(range(len(done)), key=key) for key in (lambda i: len(done[i].ids), lambda i: len(done[i].own))}
        return done if not check or all(_is_plain(runner, done[place], logits[place]) for place in worst) else None
    except Exception:  # a model refuses a tree-shaped mask in whatever way it likes
        return None


def _is_plain(runner: Runner, text: Encoded, logits: Tensor) -> bool:
    inputs = runner.layout.task.inputs(torch.tensor([text.ids[:-1]], device=runner.device))
    return runner.is_close(logits, runner.model(**inputs, use_cache=False, logits_to_keep=1).logits[0, -1])


def _packed(runner: Runner, row: Row, texts: list[Encoded], limits: Sequence[int]) -> tuple[list[Encoded], Tensor]:
    """The continued texts, and the logits [texts, vocabulary] that gave each its last token.

    The cache is one row. Each step appends a token for every unfinished text, which sees its own path alone.
    """
    device, ends, texts = runner.device, end_tokens(runner.model), list(texts)
    batch = collate([row], device, runner.dtype)
    run = partial(runner.model, cache=transformers.DynamicCache(), use_cache=True)
    visible = torch.zeros(len(texts), len(row.tokens), dtype=torch.bool, device=device)
    for place, slots in enumerate(batch.slots):
        visible[place, slots] = True
    last_slots = torch.tensor([slots[-1] for slots in batch.slots], device=device)
    logits = run(**batch.inputs, logits_to_keep=last_slots).logits[0]
    unfinished, latest = list(range(len(texts))), torch.empty_like(logits)
    while True:
        latest[unfinished] = logits
        tokens = logits.argmax(dim=-1).to(device)
        for place, token in zip(unfinished, tokens.tolist(), strict=True):
            texts[place] = Encoded((*texts[place].ids, token), texts[place].start)
        going = [
            index
            for index, place in enumerate(unfinished)
            if texts[place].ids[-1] not in ends and len(texts[place].own) < limits[place]
        ]
        if not going:
            return texts, latest
        unfinished, visible = [unfinished[index] for index in going], visible[going]
        positions = visible.sum(dim=1)
        visible = torch.cat([visible, torch.eye(len(going), dtype=torch.bool, device=device)], dim=1)
        mask = additive_mask(visible, runner.dtype)[None, None]
        logits = run(input_ids=tokens[going][None], position_ids=positions[None], attention_mask=mask).logits[0]
