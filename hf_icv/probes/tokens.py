"""Read a concept at each token. A text has it if any token does, so a long prompt around it dilutes nothing."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hf_icv.models.capture import map_tokens
from hf_icv.models.chat import render_chat
from hf_icv.models.core import Tokenizer
from hf_icv.models.devices import send
from hf_icv.models.encoding import check_fits, encode_chat, encode_whole
from hf_icv.models.layout import Layout
from hf_icv.models.prompts import Prompt, is_messages
from hf_icv.models.runner import Runner
from hf_icv.probes.contrasts import check_one_stack


def check_texts(texts: Iterable[Prompt]) -> list[Prompt]:
    if isinstance(texts, str) or is_messages(texts):
        raise TypeError("texts must be a list, not one text or one chat. Put it in a list.")
    checked = list(texts)
    for index, text in enumerate(checked):
        if not (text.strip() if isinstance(text, str) else is_messages(text)):
            raise ValueError(f"texts[{index}] is neither a text that is not empty, nor a list of chat messages.")
    return checked


def encode_texts(tokenizer: Tokenizer, texts: Sequence[Prompt], layout: Layout) -> list[tuple[int, ...]]:
    """The very tokens that a model is given for each, so that a gate reads what `score` does."""
    check_one_stack(layout)
    encoded = []
    for index, text in enumerate(texts):
        ids = encode_whole(tokenizer, text, chat=False) if isinstance(text, str) else encode_chat(tokenizer, text)
        if not ids:
            raise ValueError(f"texts[{index}] gives no tokens. Check that the tokenizer belongs to the model.")
        check_fits(len(ids), layout.context and layout.context - 1, f"texts[{index}]")  # with room for a lead
        encoded.append(ids)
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
    texts: Sequence[tuple[int, ...]],
    lead: int | None,
    layers: Sequence[int],
    reduce: Callable[[int, Tensor], Tensor],
) -> Iterator[Tensor]:
    """`map_tokens` after the `lead` token, which `reduce` does not get."""
    before = () if lead is None else (lead,)
    led = [(*before, *ids)[: runner.layout.context] for ids in texts]
    return map_tokens(runner, led, layers, lambda layer, hidden: reduce(layer, hidden[len(before) :]))


@dataclass(frozen=True)
class Detector:
    """A concept probe at one block."""

    layer: int
    scorer: Tensor
    intercept: float
    lead: int | None

    def tokens(self, runner: Runner, texts: Sequence[tuple[int, ...]]) -> list[Tensor]:
        """The probabilities [tokens] of each text, on the CPU."""
        scorer = send(self.scorer, runner.device)
        found = list(read_tokens(runner, texts, self.lead, [self.layer], lambda _, hidden: along(hidden, scorer)))
        if not found:
            return []
        probabilities = (torch.cat(found, dim=1)[0] + self.intercept).sigmoid().cpu()
        return list(probabilities.split([projections.shape[1] for projections in found]))

    def peaks(self, runner: Runner, texts: Sequence[tuple[int, ...]]) -> Tensor:
        """[texts]: the highest of each one's tokens."""
        highest = [float(tokens.max()) for tokens in self.tokens(runner, texts)]
        return torch.tensor(highest, dtype=torch.float32, device="cpu")


def split_into_pieces(tokenizer: Tokenizer, text: Prompt) -> list[tuple[str, list[int]]]:
    """The text, or the chat as its template shows it, in pieces with the places of their tokens.

    Tokens that are parts of one character share a piece. What the tokenizer skips goes with the next piece.
    """
    if not tokenizer.is_fast:
        raise ValueError(f"{type(tokenizer).__name__} does not tell where its tokens lie in a text. Use score instead.")
    shown = text if isinstance(text, str) else render_chat(tokenizer, text)
    output = tokenizer(shown, add_special_tokens=isinstance(text, str), return_offsets_mapping=True, verbose=False)
    starts, places, done = [], [], 0
    for place, (start, end) in enumerate(output["offset_mapping"]):
        if end > done and start >= done:
            starts.append(done)
            places.append([place])
        elif end > start:
            places[-1].append(place)
        done = max(done, end)
    ends = [*starts[1:], len(shown)]
    return [(shown[start:end], tokens) for start, end, tokens in zip(starts, ends, places, strict=False)]
