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
from hf_icv.serve.marks import CONTENT
from hf_icv.serve.parts import Part, Splitter
from hf_icv.serve.schema import ChatRequest, CompletionRequest, Request

SIDES = (UNSTEERED, STEERED) = (0, 1)
TITLES = ("Unsteered", "Steered")
_REFRESH_SECONDS = 0.1
_TOO_LONG = "context_length_exceeded"
_OURS = ("steering", "decay", "probes")


@dataclass
class Answer:
    pieces: list[Piece] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)

    def text(self, part: str = CONTENT) -> str:
        return "".join(each.text for each in self.parts if each.field == part)

    async def write(self, engine: Engine, job: Job, splitter: Splitter) -> None:
        async with aclosing(engine.stream(job)) as pieces:
            async for piece in pieces:
                self.pieces.append(piece)
                self.parts += splitter.feed(piece.text, last=piece.finish_reason is not None)


@dataclass
class Exchange:
    question: str
    answers: list[Answer] = field(default_factory=lambda: [Answer() for _ in SIDES])
    request: dict[str, Any] = field(default_factory=dict)
    """What the API would be sent for the steered reply."""

    @property
    def finish_reasons(self) -> set[str | None]:
        return {answer.pieces[-1].finish_reason for answer in self.answers if answer.pieces}


@dataclass
class Conversation:
    exchanges: list[Exchange] = field(default_factory=list)
    _writing: asyncio.Task[None] | None = None
    _preparing: Exchange | None = None

    @property
    def busy(self) -> bool:
        return self._preparing is not None or (self._writing is not None and not self._writing.done())

    def turns(self, side: int) -> list[dict[str, str]]:
        return _turns(self.exchanges, side)

    def stop(self) -> None:
        """Keep what has been written."""
        self._preparing = None
        if self._writing is not None:
            self._writing.cancel()

    def clear(self) -> None:
        self.stop()
        self.exchanges = []

    async def ask(
        self, catalog: Catalog, engine: Engine, question: str | None, system: str, options: dict[str, Any]
    ) -> AsyncGenerator[None, None]:
        """Start the replies, and `follow` them. `None` asks the last question again. A failure changes nothing."""
        if self.busy:
            raise Refusal("The last replies are still being written. Wait for them, or press Stop.")
        if question is None and not self.exchanges:
            raise Refusal("There is nothing to answer again yet. Send a message first.")
        if question is not None and not question.strip():
            raise Refusal("Type a message first.")
        before = self.exchanges
        earlier, new = (before, Exchange(question)) if question else (before[:-1], Exchange(before[-1].question))
        options = {"model": BASE, **options} | ({"probes": list(catalog.concepts)} if catalog.concepts else {})
        new.request = _prompt(catalog, system, earlier, new, STEERED) | options
        plain: dict[str, Any] = _prompt(catalog, system, earlier, new, UNSTEERED) | options | {"steering": {}}
        self._preparing = new
        try:
            asked = [await _read(catalog, engine, body) for body in (plain, new.request)]
        except Refusal as refusal:
            if refusal.code != _TOO_LONG:
                raise
            alone = _prompt(catalog, system, [], new, STEERED) | options
            raise Refusal(await _why_no_room(catalog, engine, alone, has_system=bool(system.strip()))) from refusal
        finally:
            if still_wanted := self._preparing is new:
                self._preparing = None
        if not still_wanted:
            return
        self.exchanges = [*earlier, new]
        jobs = [(job, request.splitter(catalog, job)) for request, (job,) in asked]
        self._writing = asyncio.create_task(self._write_both(engine, jobs, new, before))
        async for _ in self.follow():
            yield

    async def follow(self) -> AsyncGenerator[None, None]:
        """Yields as the replies grow. They go on if nobody follows them, so that a reloaded page finds them whole."""
        if (writing := self._writing) is None or writing.done():
            return
        while not writing.done():
            yield
            await asyncio.sleep(_REFRESH_SECONDS)
        if not writing.cancelled():
            writing.result()

    async def _write_both(
        self, engine: Engine, jobs: list[tuple[Job, Splitter]], new: Exchange, before: list[Exchange]
    ) -> None:
        try:
            async with asyncio.TaskGroup() as writers:
                for answer, (job, splitter) in zip(new.answers, jobs, strict=True):
                    writers.create_task(answer.write(engine, job, splitter))
        except ExceptionGroup as failures:
            self.exchanges = before
            raise failures.exceptions[0] from None


async def _read(catalog: Catalog, engine: Engine, body: dict[str, Any]) -> tuple[Request, list[Job]]:
    """By way of the API's own request, so that sending it there gives the same reply."""
    kind: type[Request] = ChatRequest if catalog.chats else CompletionRequest
    return await engine.prepare(partial(kind.read, catalog), json.dumps(body).encode())


async def _why_no_room(catalog: Catalog, engine: Engine, alone: dict[str, Any], *, has_system: bool) -> str:
    """Clearing the chat helps only if the message fits `alone`."""
    try:
        await _read(catalog, engine, alone)
    except Refusal as refusal:
        return f"Your message{', with the system prompt,' * has_system} is too long for the model. {refusal}"
    return "The chat is full, so the model has no room for this message and its reply. Press Clear to start a new one."


def _turns(exchanges: list[Exchange], side: int) -> list[dict[str, str]]:
    said = ((("user", each.question), ("assistant", each.answers[side].text())) for each in exchanges)
    return [{"role": role, "content": text} for pair in said for role, text in pair]


def _prompt(catalog: Catalog, system: str, earlier: list[Exchange], new: Exchange, side: int) -> dict[str, Any]:
    if not catalog.chats:
        return {"prompt": new.question}
    opening = [{"role": "system", "content": system}] if system.strip() else []
    return {"messages": [*opening, *_turns(earlier, side), {"role": "user", "content": new.question}]}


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
