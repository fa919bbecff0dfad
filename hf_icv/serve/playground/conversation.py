"""`Conversation`: one visitor's unsteered and steered chats, as requests to the API, and code that repeats those."""

import asyncio
import json
import pprint
import shlex
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from hf_icv.adapter.adapters import BASE
from hf_icv.serve.catalog import Catalog
from hf_icv.serve.engine import Engine, Piece
from hf_icv.serve.errors import Refusal
from hf_icv.serve.job import Job
from hf_icv.serve.schema import ChatRequest, CompletionRequest

SIDES = (UNSTEERED, STEERED) = (0, 1)
_REFRESH_SECONDS = 0.1
_OURS = ("steering", "decay", "probes")


@dataclass
class Exchange:
    question: str
    pieces: list[list[Piece]] = field(default_factory=lambda: [[], []])
    request: dict[str, Any] = field(default_factory=dict)
    """What the API would be sent for the steered reply."""

    @property
    def replies(self) -> list[str]:
        return ["".join(piece.text for piece in side) for side in self.pieces]

    @property
    def finish_reasons(self) -> set[str | None]:
        return {side[-1].finish_reason for side in self.pieces if side}


@dataclass
class Conversation:
    exchanges: list[Exchange] = field(default_factory=list)
    _writing: list[asyncio.Task[None]] = field(default_factory=list)
    _busy: bool = False

    def turns(self, side: int) -> list[dict[str, str]]:
        return _turns(self.exchanges, side)

    def stop(self) -> None:
        """Keep what has been written."""
        for task in self._writing:
            task.cancel()

    def clear(self) -> None:
        self.stop()
        self.exchanges = []

    async def ask(
        self, catalog: Catalog, engine: Engine, question: str | None, system: str, options: dict[str, Any]
    ) -> AsyncGenerator[None, None]:
        """Yields as the replies grow. `None` asks the last question again. After a failure, all is as it was."""
        if self._busy:
            raise Refusal("The last replies are still being written. Wait for them, or press Stop.")
        if question is None and not self.exchanges:
            raise Refusal("There is nothing to answer again yet. Send a message first.")
        if question is not None and not question.strip():
            raise Refusal("Type a message first.")
        before, self._busy = self.exchanges, True
        earlier, new = (before, Exchange(question)) if question else (before[:-1], Exchange(before[-1].question))
        options = options | ({"probes": list(catalog.concepts)} if catalog.concepts else {})
        try:
            bodies = [{"model": BASE, **_prompt(catalog, system, earlier, new, side), **options} for side in SIDES]
            bodies[UNSTEERED]["steering"], new.request = {}, bodies[STEERED]
            # By way of the API's own request, so that sending it there gives the same reply.
            read = partial((ChatRequest if catalog.chats else CompletionRequest).read, catalog)
            jobs = [(await engine.prepare(read, json.dumps(body).encode()))[1][0] for body in bodies]
            self.exchanges = [*earlier, new]
            self._writing = [asyncio.create_task(_write(engine, jobs[side], new, side)) for side in SIDES]
            while sum(map(_is_running, self._writing)):
                yield
                await asyncio.sleep(_REFRESH_SECONDS)
        except Exception:
            self.exchanges = before
            raise
        finally:
            self.stop()
            self._busy = False


def _is_running(task: asyncio.Task[None]) -> bool:
    """Raises what the task raised."""
    if task.done() and not task.cancelled():
        task.result()
    return not task.done()


def _turns(exchanges: list[Exchange], side: int) -> list[dict[str, str]]:
    said = ((("user", each.question), ("assistant", each.replies[side])) for each in exchanges)
    return [{"role": role, "content": text} for pair in said for role, text in pair]


def _prompt(catalog: Catalog, system: str, earlier: list[Exchange], new: Exchange, side: int) -> dict[str, Any]:
    if not catalog.chats:
        return {"prompt": new.question}
    opening = [{"role": "system", "content": system}] if system.strip() else []
    return {"messages": [*opening, *_turns(earlier, side), {"role": "user", "content": new.question}]}


async def _write(engine: Engine, job: Job, exchange: Exchange, side: int) -> None:
    async with aclosing(engine.stream(job)) as pieces:
        async for piece in pieces:
            exchange.pieces[side].append(piece)


def as_curl(url: str, body: dict[str, Any], *, needs_key: bool) -> str:
    route = "chat/completions" if "messages" in body else "completions"
    lines = [f"curl {shlex.quote(f'{url}/{route}')}", "-H 'Content-Type: application/json'"]
    lines += ['-H "Authorization: Bearer $HF_ICV_API_KEY"'] * needs_key
    return " \\\n  ".join([*lines, f"-d {shlex.quote(json.dumps(body, indent=2))}"])


def as_python(url: str, body: dict[str, Any], *, needs_key: bool) -> str:
    call, text = ("chat.completions", "message.content") if "messages" in body else ("completions", "text")
    arguments = {name: value for name, value in body.items() if name not in _OURS}
    arguments["extra_body"] = {name: body[name] for name in _OURS if name in body}
    key = "os.environ['HF_ICV_API_KEY']" if needs_key else "'none'"
    return "\n".join(
        [
            *["import os", ""] * needs_key,
            "from openai import OpenAI",
            "",
            f"client = OpenAI(base_url={url!r}, api_key={key})",
            f"reply = client.{call}.create(",
            *(f"    {name}={_literal(value)}," for name, value in arguments.items()),
            ")",
            f"print(reply.choices[0].{text})",
        ]
    )


def _literal(value: Any) -> str:
    return pprint.pformat(value, width=100, sort_dicts=False).replace("\n", "\n        ")
