"""Put a row's prompt and its two replies together, from wherever the row keeps their parts."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from hf_icv.data import shapes
from hf_icv.data.grid import Row, normalize
from hf_icv.data.table import Table
from hf_icv.data.turns import NotTurns, Turns, transcribed, turn, turns_in, unprinted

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
    passed_over: list[Row]
    """Gets the row if its replies' own turns replace a request that says something else."""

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
        if isinstance(source, str) and isinstance(target, str):
            first, second = transcribed(source), transcribed(target)
            if first and second and first[0] == second[0]:  # or else it is the whole dialogue that is rewritten
                source, target = first, second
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
        return self._prompt([(name, fields[name]) for name in prompt_parts(fields)], own, [text]), text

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
                case [*earlier, {"role": "assistant", "content": content}] if content in ("", *replies):
                    history = _joined(history, earlier)
                case turns:
                    history = _joined(history, turns)
        request = "\n\n".join(requests)
        if not system and not history and (not request or not own):
            return request or own
        turns = _joined(history, _as_turns(own))
        asked = [each["content"].strip() for each in turns if each["role"] == "user"]
        if not own and not (request.strip() in asked and turns[-1]["role"] == "user"):
            turns = [*turns, *_as_turns(request)]
        elif any(all(text.strip() not in each["content"] for each in turns) for text in requests):
            self.passed_over.append(self.row)
        return _joined(system, turns)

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
