"""Put a row's prompt and its two replies together, from wherever the row keeps their parts."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from hf_icv.data import shapes
from hf_icv.data.grid import Row, normalize
from hf_icv.data.table import Table, is_text
from hf_icv.data.turns import NotTurns, Turns, fork_transcripts, has_speaker, transcribed, turn, turns_in, unprinted

Prompt: TypeAlias = str | Turns


def prompt_parts(names: Collection[str], request_is_named: bool = False) -> list[str]:
    """Those of the normalized `names` that make up a prompt, in order."""
    requests = () if request_is_named else ("prompt",) if "prompt" in names else shapes.REQUESTS
    return [name for name in (*shapes.SYSTEM, *shapes.HISTORY, *requests) if name in names]


@dataclass(frozen=True)
class Exchange:
    """Reads the cells of one row, and fails with its place."""

    table: Table
    row: Row
    remarks: dict[str, Row]
    """What deserves a warning, with the first row that it holds for."""

    def pair(self, parts: Iterable[tuple[str, Any]], source: Any, target: Any) -> tuple[Any, ...]:
        """`parts` are the prompt's cells under their names."""
        (own, source), (other, target) = self._replies(source, target)
        if _as_turns(own) != _as_turns(other):
            self.table.fail(
                self.row, "the two conversations differ before their last reply. They must share one prompt"
            )
        prompt = self._prompt(parts, own, replies=(source, target))
        return (prompt, source, target) if prompt else (source, target)

    def _replies(self, source: Any, target: Any) -> list[tuple[Prompt, str]]:
        if isinstance(source, str) and isinstance(target, str) and (forked := fork_transcripts(source, target)):
            shared, *replies = forked
            if any(map(has_speaker, replies)):
                self.remarks.setdefault(
                    "the transcripts go on after they part, and all of that is read as the reply", self.row
                )
            source, target = ([*shared, turn("assistant", reply)] for reply in replies)
        return [self._reply(source, "source"), self._reply(target, "target")]

    def _reply(self, cell: Any, role: str) -> tuple[Prompt, str]:
        """The prompt that the cell itself holds, and its text."""
        if turns := self._turns(cell, role):
            if (last := turns[-1]["role"]) != "assistant":
                self.table.fail(
                    self.row, f"the {role} ends with a {last!r} turn. It must end with the assistant's reply"
                )
            return turns[:-1], self.table.as_text(self.row, turns[-1]["content"], role)
        if not isinstance(cell, Mapping):
            return [], self.table.as_text(self.row, cell, role)
        fields = {normalize(name): value for name, value in cell.items() if value is not None}
        if len(replies := [name for name in shapes.REPLIES if name in fields]) != 1:
            wanted = ", ".join(shapes.REPLIES)
            self.table.fail(self.row, f"the {role} is a record of {list(cell)[:9]}. It needs just one of {wanted}")
        own, text = self._reply(fields[replies[0]], role)
        parts = prompt_parts(fields)
        for name in [name for name in fields if name not in (*parts, *replies) and is_text(fields[name])][:3]:
            self.remarks.setdefault(f"the {role} is read without its text in {name[:40]!r}", self.row)
        return self._prompt([(name, fields[name]) for name in parts], own, [text]), text

    def _prompt(self, parts: Iterable[tuple[str, Any]], own: Prompt, replies: Collection[str]) -> Prompt:
        """`own` came with the replies. Data sets repeat a prompt in several columns, and it counts once."""
        system: Turns = []
        history: Turns = []
        requests: dict[str, None] = {}
        for name, cell in parts:
            match self._part(name, cell):
                case str() as text if name in shapes.SYSTEM:
                    system = [turn("system", text)]
                case str() as text:
                    requests[text] = None
                case [*earlier, {"role": "assistant", "content": ""}]:
                    history = _joined(history, earlier)
                case turns:
                    history = _joined(history, turns)
        request = "\n\n".join(requests)
        if not system and not history and (not request or not own):
            return request or own
        if own:
            turns = _as_turns(own) if history[:1] == _as_turns(own)[:1] else [*history, *_as_turns(own)]
            if any(all(text.strip() not in each["content"] for each in turns) for text in requests):
                self.remarks.setdefault(
                    "the replies' own conversation is the prompt, and not the other columns", self.row
                )
            return _joined(system, turns)
        if history and history[-1]["role"] == "assistant" and history[-1]["content"] in replies:
            # It is the whole conversation, unless a new request follows.
            history = history[:-1] if _ends_in(history[:-1], request) else history
        return _joined(system, history if _ends_in(history, request) else [*history, *_as_turns(request)])

    def _part(self, name: str, cell: Any) -> Prompt:
        if cell in (None, "") or (cell == "[]" and name in shapes.HISTORY):
            return []
        if (turns := self._turns(cell, name)) is not None:
            return turns
        text = self.table.as_text(self.row, cell, name)
        turns = transcribed(text)
        return turns if turns and (name in shapes.HISTORY or not turns[-1]["content"]) else text

    def _turns(self, cell: Any, role: str) -> Turns | None:
        try:
            return turns_in(unprinted(cell, exchanges=role in shapes.HISTORY))
        except NotTurns as problem:
            self.table.fail(self.row, f"the {role} {problem}")


def _as_turns(prompt: Prompt) -> Turns:
    return [turn("user", prompt)] * bool(prompt) if isinstance(prompt, str) else prompt


def _joined(first: Turns, second: Turns) -> Turns:
    return second if second[: len(first)] == first else first + second


def _ends_in(turns: Turns, request: str) -> bool:
    return not request or [(each["role"], each["content"].strip()) for each in turns[-1:]] == [
        ("user", request.strip())
    ]
