"""The log-probabilities of a reply's tokens or of a prompt's, and the two shapes that OpenAI gives them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_icv.model.generator import SteeredGenerator
from hf_icv.passes.likelihood import predict
from hf_icv.passes.runner import Runner
from hf_icv.tokens.encoding import Encoded
from hf_icv.tokens.tokenizing import Tokenizer

_LEAST = -9999.0  # OpenAI's stand-in for −∞, which JSON lacks


class Chance(NamedTuple):
    token: int
    log_prob: float | None
    """`None` for a prompt's first token."""
    top: Sequence[tuple[int, float]] = ()
    """The likeliest tokens in its place, with theirs."""


def chances(log_probs: Tensor, tokens: Tensor, top: int) -> list[Chance]:
    """Of `tokens` [places], from `log_probs` [places, vocabulary]."""
    values, best = (log_probs := log_probs.clamp_min(_LEAST)).topk(min(top, log_probs.shape[1]))
    rows = zip(
        *(each.tolist() for each in (tokens, log_probs.gather(1, tokens[:, None])[:, 0], best, values)), strict=True
    )
    return [Chance(token, own, list(zip(*likeliest, strict=True))) for token, own, *likeliest in rows]


@torch.no_grad()
def prompt_chances(
    steered: SteeredGenerator, ids: tuple[int, ...], strengths: Mapping[str, float], top: int
) -> list[Chance]:
    """From a pass of its own, steered as the prompt is in generation."""
    found, texts = [Chance(ids[0], None)], [Encoded(ids, 0)]
    runner = Runner(steered, blocks=steered.steering.layout.path)

    def keep(log_probs: Tensor, tokens: Tensor) -> Tensor:
        if log_probs.isnan().any():
            raise ValueError("The model's activations overflowed. Lower the strength.")
        found.extend(chances(log_probs, tokens, top))
        return log_probs[:, :0]

    if len(ids) > 1:
        list(runner.map(lambda batch: predict(runner, batch, texts, keep, steering_strength=dict(strengths)), texts))
    return found


def spelling(tokenizer: Tokenizer, token: int) -> str:
    """Written twice, since some tokenizers drop the space before the first token."""
    once, twice = (str(tokenizer.decode([token] * times, clean_up_tokenization_spaces=False)) for times in (1, 2))
    return f" {once}" if twice == f"{once} {once}" else once


def for_chat(tokenizer: Tokenizer, found: Sequence[Chance]) -> dict[str, Any]:
    def entry(token: int, log_prob: float | None) -> dict[str, Any]:
        text = spelling(tokenizer, token)
        is_whole = "\N{REPLACEMENT CHARACTER}" not in text
        return {"token": text, "logprob": log_prob, "bytes": list(text.encode()) if is_whole else None}

    content = [entry(token, own) | {"top_logprobs": [entry(*each) for each in top]} for token, own, top in found]
    return {"content": content, "refusal": None}


def for_completion(tokenizer: Tokenizer, found: Sequence[Chance], offsets: Sequence[int]) -> dict[str, Any]:
    def likeliest(each: Chance) -> dict[str, float] | None:
        if each.log_prob is None:
            return None
        # Parts of characters are all spelt alike, and the likeliest of them is to stay.
        rising = sorted([*each.top, (each.token, each.log_prob)], key=lambda pair: pair[1])
        return {spelling(tokenizer, token): value for token, value in rising}

    return {
        "tokens": [spelling(tokenizer, each.token) for each in found],
        "token_logprobs": [each.log_prob for each in found],
        "top_logprobs": list(map(likeliest, found)),
        "text_offset": offsets,
    }
