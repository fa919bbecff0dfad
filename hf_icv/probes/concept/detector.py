"""Read a concept at each token, for a probe or for an adapter's gate. A text has the concept if any token does."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

from hf_icv.backbone.devices import send
from hf_icv.backbone.layout import Layout
from hf_icv.passes.capture import map_tokens
from hf_icv.passes.runner import Runner
from hf_icv.probes.base import check_one_stack
from hf_icv.probes.concept.turns import Reading, TemplateTokens, Turns, read_text
from hf_icv.records import Count, Name, Record, optional
from hf_icv.tokens.encoding import check_fits
from hf_icv.tokens.prompts import Prompt, is_messages
from hf_icv.tokens.tokenizing import Tokenizer


def check_texts(texts: Iterable[Prompt]) -> list[Prompt]:
    if isinstance(texts, str) or is_messages(texts):
        raise TypeError("texts must be a list, not one text or one chat. Put it in a list.")
    checked = list(texts)
    for index, text in enumerate(checked):
        if not (text.strip() if isinstance(text, str) else is_messages(text)):
            raise ValueError(f"texts[{index}] is neither a text that is not empty, nor a list of chat messages.")
    return checked


def encode_texts(tokenizer: Tokenizer, texts: Sequence[Prompt], layout: Layout, turns: Turns = None) -> list[Reading]:
    """The very tokens that a model is given for each, so that a gate reads what `score` does."""
    check_one_stack(layout)
    encoded = []
    for index, text in enumerate(texts):
        reading = read_text(tokenizer, text, turns)
        if not reading.ids and isinstance(text, str):
            raise ValueError(f"texts[{index}] gives no tokens. Check that the tokenizer belongs to the model.")
        check_fits(len(reading.ids), layout.context and layout.context - 1, f"texts[{index}]")  # with room for a lead
        encoded.append(reading)
    return encoded


def along(hidden: Tensor, directions: Tensor) -> Tensor:
    """Each token is taken at length 1, since some, such as the first, are a hundred times as long as the rest."""
    return normalize(hidden, dim=-1) @ directions.to(hidden)


def lead_token(tokenizer: Tokenizer) -> int | None:
    """A line break to put before every text, unless the tokenizer puts a token of its own there.

    A model fills its first position with an outsize activation that says nothing of the token.
    """
    if tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"][0]:
        return None
    return next(iter(tokenizer("\n", add_special_tokens=False)["input_ids"]), None)


def read_tokens(
    runner: Runner,
    texts: Sequence[Reading],
    lead: int | None,
    layers: Sequence[int],
    reduce: Callable[[int, Tensor], Tensor],
) -> Iterator[Tensor]:
    """`map_tokens` of the tokens that count, with the `lead` token before each text."""
    before, context = () if lead is None else (lead,), runner.layout.context
    led = [(*before, *text.ids)[:context] for text in texts]
    places = [
        [at for place in text.places if (at := place + len(before)) < len(ids)]
        for text, ids in zip(texts, led, strict=True)
    ]
    return map_tokens(runner, list(zip(led, places, strict=True)), layers, reduce)


@dataclass(frozen=True)
class Detector:
    """A concept probe at one block."""

    layer: int
    scorer: Tensor
    intercept: float
    lead: int | None

    def tokens(self, runner: Runner, texts: Sequence[Reading]) -> list[Tensor]:
        """The probabilities of the tokens that count in each text, on the CPU."""
        scorer = send(self.scorer, runner.device)
        found = list(read_tokens(runner, texts, self.lead, [self.layer], lambda _, hidden: along(hidden, scorer)))
        if not found:
            return []
        probabilities = (torch.cat(found, dim=1)[0] + self.intercept).sigmoid().cpu()
        return list(probabilities.split([projections.shape[1] for projections in found]))

    def peaks(self, runner: Runner, texts: Sequence[Reading]) -> Tensor:
        """[texts]: the highest of each one's tokens, or 0 if none counts."""
        rows = [row for row, text in enumerate(texts) if text.places]
        highest = torch.zeros(len(texts), dtype=torch.float32, device="cpu")
        for row, tokens in zip(rows, self.tokens(runner, [texts[row] for row in rows]), strict=True):
            highest[row] = max(tokens.tolist(), default=0.0)
        return highest


def split_into_pieces(shown: str, offsets: Sequence[tuple[int, int]]) -> list[tuple[str, list[int]]]:
    """A text in pieces, with the places of their tokens.

    Tokens that are parts of one character share a piece. What the tokenizer skips goes with the next piece.
    """
    starts, places, done = [], [], 0
    for place, (start, end) in enumerate(offsets):
        if end > done and start >= done:
            starts.append(done)
            places.append([place])
        elif end > start:
            places[-1].append(place)
        done = max(done, end)
    ends = [*starts[1:], len(shown)]
    return [(shown[start:end], tokens) for start, end, tokens in zip(starts, ends, places, strict=False)]


class StoredGate(Record):
    name: Name
    threshold: Annotated[float, Field(ge=0, le=1)]
    layer: Count
    intercept: float
    lead: Count | None
    template: TemplateTokens | None = optional()


@dataclass(frozen=True, eq=False, repr=False)
class Gate:
    stored: StoredGate
    scorer: Tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Gate) and self.to_bytes() == other.to_bytes()

    def __repr__(self) -> str:
        return f"Gate({self.stored.name!r}, threshold={self.stored.threshold:g})"

    def to_bytes(self) -> bytes:
        return self.stored.model_dump_json().encode() + self.scorer.numpy().tobytes()

    def opens(self, runner: Runner, prompts: Sequence[tuple[int, ...]]) -> Tensor:
        """A bool for each prompt. One with no text has no concept in it."""
        stored, template = self.stored, self.stored.template
        texts = [template.read(ids) if template else Reading(ids, tuple(range(len(ids)))) for ids in prompts]
        return (
            Detector(stored.layer, self.scorer, stored.intercept, stored.lead).peaks(runner, texts) >= stored.threshold
        )
