"""Read a concept at each token, for a probe or for an adapter's gate. A text has the concept if any token does."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Self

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
    """A line break to put before a text whose first token counts, unless the tokenizer puts a token of its own there.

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
    """`map_tokens` of the tokens that count, with the `lead` token before the texts that need one."""

    def led(text: Reading) -> tuple[tuple[int, ...], list[int]]:
        ids = (*(before := text.lead(lead)), *text.ids)[: runner.layout.context]
        return ids, [at for place in text.places if (at := place + len(before)) < len(ids)]

    return map_tokens(runner, list(map(led, texts)), layers, reduce)


@dataclass(frozen=True)
class Detector:
    """A concept probe at one block."""

    layer: int
    scorer: Tensor
    intercept: float
    lead: int | None

    def to(self, device: torch.device) -> Self:
        return replace(self, scorer=send(self.scorer, device))

    def log_odds(self, hidden: Tensor) -> Tensor:
        """Of each token of `hidden` [..., hidden], on the scorer's device."""
        return along(hidden.detach().float(), self.scorer).to(self.scorer.device) + self.intercept

    def tokens(self, runner: Runner, texts: Sequence[Reading]) -> list[Tensor]:
        """The probabilities of the tokens that count in each text, on the CPU."""
        here, counting = self.to(runner.device), [text for text in texts if text.places]
        found = list(read_tokens(runner, counting, self.lead, [self.layer], lambda _, hidden: here.log_odds(hidden)))
        probabilities = torch.cat(found, dim=1)[0].sigmoid().cpu() if found else torch.empty(0, device="cpu")
        parts = iter(probabilities.split([each.shape[1] for each in found]))
        return [next(parts) if text.places else probabilities[:0] for text in texts]

    def peaks(self, runner: Runner, texts: Sequence[Reading]) -> Tensor:
        """[texts]: the highest of each one's tokens, or 0 if none counts."""
        highest = [max(tokens.tolist(), default=0.0) for tokens in self.tokens(runner, texts)]
        return torch.tensor(highest, dtype=torch.float32, device="cpu")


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
    live: bool = optional(False)
    """Whether it reads the reply too, and opens only from the token after the one at which it fires."""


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

    @property
    def detector(self) -> Detector:
        stored = self.stored
        return Detector(stored.layer, self.scorer, stored.intercept, None if stored.live else stored.lead)

    def reading(self, ids: tuple[int, ...]) -> Reading:
        """A live gate reads the very tokens that generation does. So it has no lead, and skips the first instead."""
        places = self.stored.template.read(ids).places if self.stored.template else range(len(ids))
        return Reading(ids, tuple(place for place in places if place or not self.stored.live))

    def first_fired(self, runner: Runner, prompts: Sequence[tuple[int, ...]]) -> list[int | None]:
        """The place in each prompt of the first token that reaches the threshold."""
        texts = list(map(self.reading, prompts))
        fired = ((tokens >= self.stored.threshold).nonzero() for tokens in self.detector.tokens(runner, texts))
        return [text.places[int(found[0])] if len(found) else None for text, found in zip(texts, fired, strict=True)]
