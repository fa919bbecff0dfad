"""Read a concept in short spans of tokens, for a probe or for a gate. A text has the concept if any span does."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Self

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

from hf_icv.backbone.devices import send
from hf_icv.backbone.layout import Layout
from hf_icv.maths.pooling import ABSENT, contributions, discounted, pooled, with_absent
from hf_icv.passes.capture import map_tokens
from hf_icv.passes.runner import Runner
from hf_icv.probes.base import check_one_stack
from hf_icv.probes.concept.turns import Reading, TemplateTokens, Turns, read_text
from hf_icv.records import Count, Name, Record, optional
from hf_icv.tokens.encoding import check_fits
from hf_icv.tokens.prompts import Prompt, is_messages
from hf_icv.tokens.tokenizing import Tokenizer

Span = Annotated[int, Field(ge=1, le=256)]
Discount = Annotated[float, Field(ge=0)]


def check_texts(texts: Iterable[Prompt], what: str = "texts") -> list[Prompt]:
    if isinstance(texts, str) or is_messages(texts):
        raise TypeError(f"{what} must be a list, not one text or one chat. Put it in a list.")
    checked = list(texts)
    for index, text in enumerate(checked):
        if not (text.strip() if isinstance(text, str) else is_messages(text)):
            raise ValueError(f"{what}[{index}] is neither a text that is not empty, nor a list of chat messages.")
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


def span_table(spans: Sequence[Sequence[int]], length: int) -> Tensor:
    """[spans, length] on the CPU, filled up with −1. With no spans, it has an empty one."""
    return torch.tensor([[*span, *[-1] * (length - len(span))] for span in spans or [()]], device="cpu")


@dataclass(frozen=True)
class Detector:
    """A concept probe at one block."""

    layer: int
    scorer: Tensor
    query: Tensor
    """Gives each token its attention within its span."""
    intercept: float
    lead: int | None
    span: int
    """The most tokens that are pooled."""
    discount: float
    """How much less a later span counts."""

    def to(self, device: torch.device) -> Self:
        return replace(self, scorer=send(self.scorer, device), query=send(self.query, device))

    def read(self, hidden: Tensor) -> Tensor:
        """[..., 2]: the score and the attention of each token of `hidden` [..., hidden], on the scorer's device."""
        return along(hidden.detach().float(), torch.stack([self.scorer, self.query], dim=1)).to(self.scorer.device)

    def probability(self, scores: Tensor, ranks: Tensor | None = None) -> Tensor:
        """From the `scores` [..., spans] of a text's spans in order, or of those with these `ranks`."""
        return (discounted(scores, self.discount, ranks) + self.intercept).sigmoid()

    def peak(self, spans: Tensor) -> Tensor:
        """[...] from [..., spans, span, 2]: the probability of the highest span, or 0 if no token counts."""
        return self.probability(pooled(spans)).amax(dim=-1)

    def spans(self, runner: Runner, texts: Sequence[Reading]) -> list[Tensor]:
        """What it reads in each text, as [spans, span, 2] on the CPU."""
        here, counting = self.to(runner.device), [text for text in texts if text.places]
        found = list(read_tokens(runner, counting, self.lead, [self.layer], lambda _, hidden: here.read(hidden)))
        tokens = torch.cat(found, dim=1)[0].cpu() if found else torch.empty(0, 2, device="cpu")
        parts = iter(tokens.split([each.shape[1] for each in found]))
        return [in_spans(next(parts) if text.places else tokens[:0], text, self.span) for text in texts]

    def peaks(self, runner: Runner, texts: Sequence[Reading]) -> Tensor:
        return torch.tensor(
            [float(self.peak(spans)) for spans in self.spans(runner, texts)], dtype=torch.float32, device="cpu"
        )

    def tokens(self, runner: Runner, text: Reading) -> list[float]:
        """For each token that counts, its span's probability, lowered by as much as it adds less than the top token."""
        (spans,) = self.spans(runner, [text])
        present = spans[..., 0] > ABSENT
        parts = contributions(spans).where(present, ABSENT)
        return self.probability(pooled(spans) + (parts - parts.amax(dim=1, keepdim=True)).T).T[present].tolist()


def in_spans(tokens: Tensor, text: Reading, length: int) -> Tensor:
    """[..., spans, length, 2] from `read_tokens` of the text, which may lack the last to make room for a lead."""
    table = span_table(text.spans(length), length).clamp_max(tokens.shape[-2])
    return with_absent(tokens)[..., send(table, tokens.device), :]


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
    span: Span = optional(1)
    discount: Discount = optional(0.0)
    live: bool = optional(False)
    """Whether it reads the reply too, and opens only from the token after the one at which it fires."""

    @property
    def tensor_names(self) -> tuple[str, ...]:
        """A span of one token needs no attention."""
        return ("scorer", "query") if self.span > 1 else ("scorer",)


@dataclass(frozen=True, eq=False, repr=False)
class Gate:
    stored: StoredGate
    tensors: Mapping[str, Tensor]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Gate) and self.to_bytes() == other.to_bytes()

    def __repr__(self) -> str:
        return f"Gate({self.stored.name!r}, threshold={self.stored.threshold:g})"

    def to_bytes(self) -> bytes:
        return self.stored.model_dump_json().encode() + b"".join(t.numpy().tobytes() for t in self.tensors.values())

    @property
    def detector(self) -> Detector:
        stored, scorer = self.stored, self.tensors["scorer"]
        query = self.tensors.get("query", torch.zeros_like(scorer))
        lead = None if stored.live else stored.lead
        return Detector(stored.layer, scorer, query, stored.intercept, lead, stored.span, stored.discount)

    def reading(self, ids: tuple[int, ...]) -> Reading:
        """A live gate reads the very tokens that generation does. So it has no lead, and skips the first instead."""
        places = self.stored.template.read(ids).places if self.stored.template else range(len(ids))
        return Reading(ids, tuple(place for place in places if place or not self.stored.live))
