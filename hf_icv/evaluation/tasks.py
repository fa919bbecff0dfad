"""Real work for a chat model, and whether a reply does it. The requests in `tasks.jsonl` are model-written."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from importlib.resources import files
from typing import Any, NamedTuple

NEW_TOKENS = {"long": 180, "json": 128, "code": 180, "format": 64, "facts": 48}

_FENCED = re.compile(r"^[ \t]*```\w*[ \t]*\n(.*?)(?:^[ \t]*```|\Z)", re.DOTALL | re.MULTILINE)


class Task(NamedTuple):
    kind: str
    """One of `NEW_TOKENS`."""
    prompt: str
    expected: Any = None
    """The values that JSON holds, the name that code defines, or a regular expression for a format or a fact."""

    def is_done(self, reply: str) -> bool:
        if self.kind == "json":
            return set(self.expected) <= set(_values(json_in(reply)))
        if self.kind == "code":
            return self.expected in _functions(code_in(reply))
        return re.search(self.expected, reply) is not None


def shipped_tasks() -> list[Task]:
    lines = files("hf_icv.evaluation").joinpath("tasks.jsonl").read_text("utf-8").splitlines()
    return [Task(**json.loads(line)) for line in lines]


def code_in(reply: str) -> str:
    """The first fenced block, or else the whole reply."""
    return fenced[1] if (fenced := _FENCED.search(reply)) else reply


def json_in(reply: str) -> Any:
    """The object or array that starts at the first bracket, so words around it do no harm. `None` if there is none."""
    text = code_in(reply)
    if bracket := re.search(r"[{\[]", text):
        with suppress(ValueError, RecursionError):
            return json.JSONDecoder().raw_decode(text, bracket.start())[0]
    return None


def _values(document: Any) -> Iterator[str]:
    if isinstance(document, dict | list):
        for part in document.values() if isinstance(document, dict) else document:
            yield from _values(part)
    elif document is not None:
        yield str(document)


def _functions(code: str) -> set[str]:
    """The names that it defines, if it parses. It is never run."""
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        return {node.name for node in ast.walk(ast.parse(code)) if isinstance(node, ast.FunctionDef)}
    return set()


def second_half(reply: str) -> str:
    """From the start of a line near the middle, or else from the middle word."""
    middle = len(reply) / 2
    lines = [found.end() for found in re.finditer(r"\n+", reply) if abs(found.end() - middle) <= middle / 3]
    words = [found.end() for found in re.finditer(r"\s+", reply)]
    return reply[min(lines or words or [int(middle)], key=lambda start: abs(start - middle)) :]
