"""Which tokens of a text or a chat a concept probe counts: what was said in some turns, and none of the template's."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise, takewhile
from typing import Annotated, Any, NamedTuple, TypeAlias

from pydantic import Field

from hf_icv.records import Count, Record
from hf_icv.tokens.chat import TemplateRefusal, as_shown, render_as_is, renders_text, showable
from hf_icv.tokens.encoding import encode_chat, shared_length
from hf_icv.tokens.prompts import Messages, Prompt
from hf_icv.tokens.tokenizing import BREAK, Tokenizer, as_text, tokenize

Turns: TypeAlias = str | Collection[str] | None
"""`"last"`, some roles, or `None` for all but the system's."""
ROLES = ("system", "developer", "user", "assistant", "tool")

_START, _END = "\ufdd1", "\ufdd2"  # like `BREAK`, they are no characters
_SAID = ("content", "reasoning_content", "thinking", "reasoning")
_Ids = Annotated[tuple[Count, ...], Field(min_length=1, max_length=4096)]


class Reading(NamedTuple):
    ids: tuple[int, ...]
    places: tuple[int, ...]
    """Of the tokens that count. The model sees the others too."""

    def lead(self, token: int | None) -> tuple[int, ...]:
        """What is put before it. A chat needs nothing, since its first token does not count."""
        return (token,) if token is not None and self.places[:1] == (0,) else ()

    def spans(self, length: int) -> list[range]:
        """Indices of the `places`, up to `length` in a row. A span ends where the next token does not count."""
        starts = [at for at, place in enumerate(self.places) if not at or self.places[at - 1] != place - 1]
        turns = (range(start, end) for start, end in pairwise([*starts, len(self.places)]))
        return [turn[first : first + length] for turn in turns for first in range(0, len(turn), length)]

    def only(self, span: range) -> "Reading":
        """Up to the end of one of its spans, which alone counts."""
        return Reading(self.ids[: self.places[span[-1]] + 1], self.places[span.start : span.stop])


def check_turns(turns: Turns) -> Turns:
    if turns is None or turns == "last":
        return turns
    roles = [turns] if isinstance(turns, str) else list(turns)
    if not roles or not set(roles) <= set(ROLES):
        raise ValueError(f"turns must be 'last', or roles among {ROLES}, not {turns!r}.")
    return roles


def read_text(tokenizer: Tokenizer, text: Prompt, turns: Turns = None) -> Reading:
    """A string counts whole."""
    if isinstance(text, str):
        ids = tokenize(tokenizer, [as_text(tokenizer, text)], special=True)[0].ids
    elif renders_text(tokenizer) and tokenizer.is_fast:
        return locate(tokenizer, text, turns)[0]
    else:  # its turns cannot be found among the tokens, so the others are left out
        kept = [turn for turn, counts in zip(text, _counting(text, turns), strict=True) if counts]
        ids = encode_chat(tokenizer, kept) if kept else ()
    return Reading(ids, tuple(range(len(ids))))


def locate(tokenizer: Tokenizer, text: Prompt, turns: Turns) -> tuple[Reading, str, list[tuple[int, int]]]:
    """The reading, the text or the chat as its template shows it, and where each token lies in that."""
    if isinstance(text, str):
        bare = _unmarked(marked := as_text(tokenizer, text))
    else:
        # Space at the ends of a turn counts, as it does while it is written, unless the template trims it.
        inside, marked = (_render_marked(tokenizer, text, turns, keep) for keep in (str.strip, str))
        if (bare := _unmarked(inside)) != _unmarked(marked):
            marked = inside
    (tokens,) = tokenize(tokenizer, [bare], special=isinstance(text, str), offsets=True)
    counts = bytearray()  # for each character
    for before, part in re.findall(f"([{_START}{_END}]?)([^{_START}{_END}]*)", marked.replace(BREAK, "")):
        counts += bytes([before == _START]) * len(part)
    places = (at for at, (start, end) in enumerate(tokens.offsets) if isinstance(text, str) or any(counts[start:end]))
    return Reading(tokens.ids, tuple(places)), bare.replace(BREAK, ""), tokens.offsets


def _unmarked(text: str) -> str:
    return re.sub(f"[{_START}{_END}]", "", text)


def _counting(chat: Messages, turns: Turns) -> list[bool]:
    if turns == "last":
        return [at == len(chat) - 1 for at in range(len(chat))]
    if turns is None:
        return [turn["role"] not in ("system", "developer") for turn in chat]
    return [turn["role"] in turns for turn in chat]


def _render_marked(tokenizer: Tokenizer, chat: Messages, turns: Turns, keep: Callable[[str], str]) -> str:
    """The chat as a model is given it, with `_START` and `_END` around what `keep` leaves of each text that counts."""

    def marked(value: Any, counts: bool) -> Any:
        if isinstance(value, Mapping):
            return {key: each if key in ("type", "id") else marked(each, counts) for key, each in value.items()}
        if isinstance(value, list):
            return [marked(each, counts) for each in value]
        if not isinstance(value, str):
            return value
        kept = keep(text := as_text(tokenizer, _unmarked(value)))
        return text.replace(kept, f"{_START}{kept}{_END}", 1) if counts and kept else text

    shown = [
        {key: marked(value, counts) if key in (*_SAID, "tool_calls") else value for key, value in turn.items()}
        for turn, counts in zip(as_shown(tokenizer, chat), _counting(chat, turns), strict=True)
    ]
    return render_as_is(tokenizer, shown, add_generation_prompt=chat[-1]["role"] != "assistant")


class TemplateTokens(Record):
    """Enough of a chat template for a gate, which has no tokenizer, to count the tokens that `read_text` counts."""

    user_opening: tuple[Count, ...]
    """What begins a user's turn. All before the first is the system's. Empty if the template does not set it apart."""
    separators: Annotated[tuple[_Ids, ...], Field(max_length=16)]

    def read(self, ids: tuple[int, ...]) -> Reading:
        first = next(iter(_occurrences(self.user_opening, ids)), None) if self.user_opening else None
        skipped = {at + step for each in self.separators for at in _occurrences(each, ids) for step in range(len(each))}
        start = 0 if first is None else first + len(self.user_opening)
        return Reading(ids, tuple(at for at in range(start, len(ids)) if at not in skipped))


def template_tokens(tokenizer: Tokenizer) -> TemplateTokens | None:
    """From the tokens around the turns of a few short chats."""
    if not (renders_text(tokenizer) and tokenizer.is_fast):
        return None
    user, reply, system = ({"role": role, "content": "a"} for role in ("user", "assistant", "system"))
    alone, after_system = (_between_turns(tokenizer, chat) for chat in ([user], showable(tokenizer, [system, user])))
    later = alone
    with suppress(TemplateRefusal):  # by a template for one exchange
        later = _between_turns(tokenizer, [user, reply, user])
    ends = [between[-2][::-1] for between in (alone, after_system)]
    opening = ends[0][: shared_length(*ends)][::-1]
    # Space at its end may join the user's first word.
    spaces = sum(1 for _ in takewhile(lambda token: not str(tokenizer.decode([token])).strip(), reversed(opening)))
    separators = [each for each in (opening, *alone, *later[1:]) if str(tokenizer.decode(list(each))).strip()]
    return TemplateTokens(user_opening=opening[: len(opening) - spaces], separators=tuple(dict.fromkeys(separators)))


def _between_turns(tokenizer: Tokenizer, chat: Messages) -> list[tuple[int, ...]]:
    """The runs of tokens before, between and after the turns' contents."""
    ids, places = read_text(tokenizer, chat, ROLES)
    runs = [ids[start + 1 : end] for start, end in zip((-1, *places), (*places, len(ids)), strict=True)]
    return [runs[0], *filter(None, runs[1:-1]), runs[-1]]


def _occurrences(part: Sequence[int], ids: tuple[int, ...]) -> list[int]:
    return [at for at, token in enumerate(ids) if token == part[0] and ids[at : at + len(part)] == part]
