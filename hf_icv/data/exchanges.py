"""Put a row's prompt and its replies together, from wherever the row keeps their parts."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

from hf_icv.data import shapes
from hf_icv.data.grid import Row, normalize
from hf_icv.data.messages import NotTurns, Turns, fork_transcripts, tools_in, transcribed, turn, turns_in, unprinted
from hf_icv.data.table import Table, has_unread_meaning

Prompt: TypeAlias = str | Turns

_NO_PROMPT = "--prompt '' for pairs, or --question '' for statements (prompt='' or question='' in Python)"


@dataclass(frozen=True)
class Exchange:
    """Reads the cells of one row, and fails with its place."""

    table: Table
    row: Row
    parts: Mapping[int, str]
    """The prompt's columns, with the part that each holds."""

    def pair(self, source: Any, target: Any) -> tuple[Any, ...]:
        if isinstance(source, str) and isinstance(target, str):
            source, target = fork_transcripts(source, target) or (source, target)
        (own, source), (other, target) = self._reply(source, "source"), self._reply(target, "target")
        if as_turns(own) != as_turns(other):
            self._fail("the two conversations differ before their last reply. They must share one prompt and tool use")
        prompt = self._prompt(own, replies=(source, target))
        return (prompt, source, target) if prompt else (source, target)

    def statement(self, cell: Any, name: str) -> Prompt | tuple[str, str]:
        """A text, a question with its answer, or a chat. `name` is that of the cell's column."""
        if turns := self.turns(cell, name):
            return self._prompt(turns)
        text = self.table.as_text(self.row, cell, "answer" if self.parts else "statement")
        if not self.parts:
            return text
        if not asks(prompt := self._prompt(replies=[text])):
            self._fail("the question is empty. Fill it in, or remove the row")
        is_plain = isinstance(prompt, str) and name != "completion"  # which is TRL's name for a chat's reply
        return (str(prompt), text) if is_plain else [*as_turns(prompt), turn("assistant", text)]

    def request(self) -> Prompt:
        """The prompt alone, so a chat without its last reply."""
        if isinstance(prompt := self._prompt(), list) and prompt and prompt[-1]["role"] == "assistant":
            prompt = prompt[:-1]
        return prompt if asks(prompt) else self._fail("the prompt is empty. Fill it in, or remove the row")

    def _prompt(self, own: Prompt = "", replies: Collection[str] = ()) -> Prompt:
        """`own` came with the replies. Data sets repeat a prompt in several columns, and it counts once."""
        system: Turns = []
        history: Turns = []
        tools, requests, said = [], [], set[str]()
        for column, name in self.parts.items():
            match self._part(name, self.row.get(column)):
                case list(schemas) if name in shapes.TOOLS:
                    tools += schemas
                case str(text) if name in shapes.SYSTEM:
                    system = _joined(system, [turn("system", text)])
                case str(text):
                    requests += [] if text.strip() in said else [text]
                    said.add(text.strip())
                case turns:
                    history = _joined(history, turns[:-1] if turns[-1:] == [turn("assistant", "")] else turns)
                    said |= {each["content"].strip() for each in turns if each["content"] and name in shapes.CHATS}
        request, turns = "\n\n".join(requests), as_turns(own)
        if not (tools or system or history or (request and own)):
            return request or own
        if turns and turns[0]["role"] != "assistant":  # it is a conversation in itself
            turns = turns if history[:1] == turns[:1] else [*history, *turns]
            if any(all(text.strip() not in (each["content"] or "") for each in turns) for text in requests):
                self._fail(f"the prompt is not in the conversation beside it. To read only that, pass {_NO_PROMPT}")
            return self._with_tools(_joined(system, turns), tools)
        if request and history[-1:] != [turn("user", request)]:
            history = [*history, turn("user", request)]
        if replies and history and (last := history[-1])["role"] == "assistant":
            if {last["content"], _after_thought(last, last["content"])}.isdisjoint(replies):
                self._fail("the prompt ends with another reply of the assistant's. Remove that turn, or its column")
            history = history[:-1]  # it is the whole conversation
        return self._with_tools(_joined(system, history + turns), tools)

    def turns(self, cell: Any, name: str) -> Turns | None:
        """`None` if the cell holds no chat."""
        try:
            if name in shapes.TOOLS:
                return tools_in(unprinted(cell, is_chat=True))
            turns = turns_in(unprinted(cell, is_chat=name in shapes.HISTORY))
        except NotTurns as problem:
            self._fail(f"the {name}{' cell' if name.endswith('s') else ''} {problem}")
        return transcribed(cell) if turns is None and name in shapes.HISTORY and isinstance(cell, str) else turns

    def _reply(self, cell: Any, role: str) -> tuple[Prompt, str]:
        """The prompt that the cell itself holds, and its text."""
        if turns := self.turns(cell, role):
            *earlier, last = turns
            if "tool_calls" in last:
                self._fail(f"the {role} calls a tool, and only a reply in text can be fitted on. Remove the row")
            if last["role"] != "assistant":
                self._fail(f"the {role} goes on to a {last['role']!r} turn. End it with the reply that differs")
            return earlier, _after_thought(last, self.table.as_text(self.row, last["content"], role))
        if not isinstance(cell, Mapping):
            return [], self.table.as_text(self.row, cell, role)
        fields = {normalize(name): value for name, value in cell.items() if value}
        if len(replies := [name for name in shapes.REPLIES if name in fields]) != 1:
            self._fail(f"the {role} is a record of {list(cell)[:9]}. It needs just one of {', '.join(shapes.REPLIES)}")
        own, text = self._reply(fields.pop(replies[0]), role)
        names = [name for name in shapes.PROMPT_PARTS if name in fields]
        for name in fields.keys() - {*names, *map(normalize, shapes.THOUGHTS)}:
            if has_unread_meaning(name, fields[name]):
                self._fail(f"the {role} has {name[:40]!r} beside its reply. Remove it, unless it is the 'prompt'")
        row = Row(self.row.place, dict(enumerate(map(fields.get, names))))
        return Exchange(self.table, row, dict(enumerate(names)))._prompt(own, [text]), _after_thought(cell, text)

    def _part(self, name: str, cell: Any) -> Prompt:
        if cell in (None, "") or (cell == "[]" and name in shapes.HISTORY):
            return []
        if (turns := self.turns(cell, name)) is not None:
            return turns
        turns = transcribed(text := self.table.as_text(self.row, cell, name))
        return turns if turns and not turns[-1]["content"] else text

    def _with_tools(self, turns: Turns, tools: list[dict[str, Any]]) -> Turns:
        """All the tools go on the first message."""
        tools = [*tools, *(tool for each in turns for tool in each.pop("tools", ()) if tool not in tools)]
        if tools and not turns:
            self._fail("there are tools, but no prompt. Name its column with --prompt (prompt= in Python)")
        return [turns[0] | {"tools": tools}, *turns[1:]] if tools else turns

    def _fail(self, problem: str) -> NoReturn:
        self.table.fail(self.row, problem)


def as_turns(prompt: Prompt | tuple[str, str]) -> Turns:
    if isinstance(prompt, tuple):
        return [turn("user", prompt[0]), turn("assistant", prompt[1])]
    return [turn("user", prompt)] * bool(prompt) if isinstance(prompt, str) else prompt


def asks(prompt: Prompt) -> bool:
    """Whether it holds more than a system prompt."""
    return any(each["role"] not in ("system", "developer") for each in as_turns(prompt))


def _after_thought(record: Mapping[str, Any], answer: str) -> str:
    thought = next(filter(None, map(record.get, shapes.THOUGHTS)), None)
    return f"<think>\n{thought}\n</think>\n\n{answer}" if thought else answer


def _joined(first: Turns, second: Turns) -> Turns:
    return second if second[: len(first)] == first else first + second
