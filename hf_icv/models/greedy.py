"""Continue many prompts greedily, computing what they share once and dropping each as soon as it ends."""

from collections import ChainMap
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from hf_icv.models.batches import Row, additive_mask, collate, packed_rows
from hf_icv.models.encoding import Encoded
from hf_icv.models.modes import evaluating
from hf_icv.models.runner import Runner
from hf_icv.models.sampling import continue_prompts, end_tokens
from hf_icv.models.workers import ALONE, Workers
from hf_icv.progress import progress

_ROW_TEXTS = 48
_ROW_TOKENS = 1000  # beyond the longest prompt. Every token attends over the whole row, so a longer one costs more.
_LONGEST_PACKED = 3072


def continue_greedily(
    runner: Runner, prompts: Sequence[tuple[int, ...]], new_tokens: int, what: str, workers: Workers = ALONE
) -> list[Encoded]:
    """Each prompt with its likeliest continuation, up to and including an end token. `what` names the progress bar."""
    texts = [Encoded(prompt, len(prompt)) for prompt in prompts]
    runner.check_vocabulary(texts)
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
                members = [texts[index] for index in row.columns]
                done = _try_packed(runner, row, members, new_tokens, check=not written) if packs else None
                packs = done is not None
                written |= zip(row.columns, done or _padded(runner, members, new_tokens), strict=True)
                bar.update(len(members))
        return written

    found = ChainMap(*workers.gather(write))
    return [found[index] for index in range(len(texts))]


def _padded(runner: Runner, texts: Sequence[Encoded], new_tokens: int) -> list[Encoded]:
    size = max(1, 8 * runner.budget // max(len(text.ids) for text in texts))
    prompts = [text.ids for text in texts]
    return continue_prompts(
        runner.model, prompts, max_new_tokens=new_tokens, batch_size=size, do_sample=False, repetition_penalty=1.0
    )


def _try_packed(
    runner: Runner, row: Row, texts: list[Encoded], new_tokens: int, *, check: bool
) -> list[Encoded] | None:
    """`None` if the model refuses a tree, or under `check` if its last logits are not those of a plain pass."""
    try:
        done, logits = _packed(runner, row, texts, new_tokens)
        # The longest outruns a window over its own tokens, and the latest to end one over the row's.
        worst = {max(range(len(done)), key=key) for key in (lambda i: len(done[i].ids), lambda i: len(done[i].own))}
        return done if not check or all(_is_plain(runner, done[place], logits[place]) for place in worst) else None
    except Exception:  # a model refuses a tree-shaped mask in whatever way it likes
        return None


def _is_plain(runner: Runner, text: Encoded, logits: Tensor) -> bool:
    inputs = runner.layout.task.inputs(torch.tensor([text.ids[:-1]], device=runner.device))
    return runner.agree(logits, runner.model(**inputs, use_cache=False, logits_to_keep=1).logits[0, -1])


def _packed(runner: Runner, row: Row, texts: list[Encoded], new_tokens: int) -> tuple[list[Encoded], Tensor]:
    """The continued texts, and the logits [texts, vocabulary] that gave each its last token.

    The cache is one row. Each step appends a token for every unfinished text, which sees its own path alone.
    """
    from transformers import DynamicCache

    device, ends, texts = runner.device, end_tokens(runner.model), list(texts)
    batch = collate([row], device, runner.dtype)
    run = partial(runner.model, cache=DynamicCache(), use_cache=True)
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
        going = [index for index, place in enumerate(unfinished) if texts[place].ids[-1] not in ends]
        if not going or len(texts[unfinished[0]].own) == new_tokens:
            return texts, latest
        unfinished, visible = [unfinished[index] for index in going], visible[going]
        positions = visible.sum(dim=1)
        visible = torch.cat([visible, torch.eye(len(going), dtype=torch.bool, device=device)], dim=1)
        mask = additive_mask(visible, runner.dtype)[None, None]
        logits = run(input_ids=tokens[going][None], position_ids=positions[None], attention_mask=mask).logits[0]
