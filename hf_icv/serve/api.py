"""The routes of OpenAI's API."""

import json
import logging
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.sse import EventSourceResponse, format_sse_event
from starlette.exceptions import HTTPException

from hf_icv.adapter.adapters import BASE
from hf_icv.serve import schema
from hf_icv.serve.catalog import Catalog
from hf_icv.serve.engine import Engine, Piece
from hf_icv.serve.errors import Refusal
from hf_icv.serve.guard import refuse
from hf_icv.serve.job import Job
from hf_icv.serve.moderation import moderate

log = logging.getLogger(__name__)

_FAILED = Refusal("The server failed to write this reply. Its log has the cause.", status=500)


def make_api(catalog: Catalog, engine: Engine) -> FastAPI:
    """To be mounted at /v1."""
    api, started = FastAPI(openapi_url=None), int(time.time())
    api.add_exception_handler(Refusal, lambda _, error: refuse(error))
    api.add_exception_handler(HTTPException, _no_such_route)  # type: ignore[arg-type]
    api.add_exception_handler(Exception, lambda *_: refuse(_FAILED))

    def card(name: str) -> dict[str, Any]:
        catalog.strengths(name, None)
        about = catalog.base_id if name == BASE else catalog.steered.steering_config[name].description
        return {"id": name, "object": "model", "created": started, "owned_by": "hf_icv", "description": about}

    @api.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card(name) for name in (*catalog.adapters, BASE)]}

    @api.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        return card(name)

    @api.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(schema.ChatRequest, await request.body())

    @api.post("/completions")
    async def complete(request: Request) -> Response:
        return await answer(schema.CompletionRequest, await request.body())

    @api.post("/moderations")
    async def moderations(request: Request) -> dict[str, Any]:
        texts = await engine.prepare(partial(schema.ModerationRequest.read, catalog), await request.body())
        return await engine.compute(partial(moderate, catalog, texts))

    async def answer(kind: type[schema.Request], body: bytes) -> Response:
        request, job = await engine.prepare(partial(kind.read, catalog), body)
        reply, pieces = _Reply(request, job), engine.stream(job)
        first = await anext(pieces)  # so that a full queue is a status, and not an event
        if request.stream:
            return _Events(reply.events(first, pieces), pieces)
        async with aclosing(pieces):
            return Response(json.dumps(reply.whole([piece async for piece in pieces])), media_type="application/json")

    return api


class _Events(EventSourceResponse):
    """Frees the reply's place however the response ends, even before its first event."""

    def __init__(self, events: AsyncIterator[bytes], pieces: AsyncGenerator[Piece, None]) -> None:
        super().__init__(events, headers={"Cache-Control": "no-cache"})
        self._pieces = pieces

    async def __call__(self, *arguments: Any) -> None:
        async with aclosing(self._pieces):
            await super().__call__(*arguments)


class _Reply:
    """A reply in the shapes that OpenAI gives it."""

    def __init__(self, request: schema.Request, job: Job) -> None:
        self._chat, self._prompt_tokens = isinstance(request, schema.ChatRequest), len(job.prompt)
        self._shown_probes = dict.fromkeys([*request.probes, *request.stop_on])
        self._with_usage = request.stream_options is not None and request.stream_options.include_usage
        chat_object = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if self._chat else "text_completion",
            "created": int(time.time()),
            "model": request.model,
        }

    def whole(self, pieces: list[Piece]) -> dict[str, Any]:
        text, last = "".join(piece.text for piece in pieces), pieces[-1]
        said = {"message": {"role": "assistant", "content": text, "refusal": None}} if self._chat else {"text": text}
        return self._with_choice(said, last) | {"usage": self._usage(last)}

    async def events(self, first: Piece, pieces: AsyncIterator[Piece]) -> AsyncIterator[bytes]:
        try:
            if self._chat:
                yield self._chunk({"delta": {"role": "assistant", "content": ""}}, first)
            async for piece in pieces:
                if piece.text:
                    said = {"delta": {"content": piece.text}} if self._chat else {"text": piece.text}
                    yield self._chunk(said, piece._replace(finish_reason=None))
            yield self._chunk({"delta": {}} if self._chat else {"text": ""}, piece)
            if self._with_usage:
                yield _event(self._head | {"choices": [], "usage": self._usage(piece)})
        except Refusal as refusal:
            yield _event(refusal.body())
        except Exception:
            log.exception("A reply failed.")
            yield _event(_FAILED.body())
        yield format_sse_event(data_str="[DONE]")

    def _chunk(self, said: dict[str, Any], piece: Piece) -> bytes:
        return _event(self._with_choice(said, piece) | ({"usage": None} if self._with_usage else {}))

    def _with_choice(self, said: dict[str, Any], piece: Piece) -> dict[str, Any]:
        choice = {"index": 0, **said, "logprobs": None, "finish_reason": piece.finish_reason}
        if found := {name: piece.readings[name] for name in self._shown_probes}:
            choice["probes"] = {name: {"score": each.score, "flagged": each.flagged} for name, each in found.items()}
        return self._head | {"choices": [choice]}

    def _usage(self, last: Piece) -> dict[str, int]:
        prompt = self._prompt_tokens
        return {"prompt_tokens": prompt, "completion_tokens": last.tokens, "total_tokens": prompt + last.tokens}


def _event(data: dict[str, Any]) -> bytes:
    return format_sse_event(data_str=json.dumps(data))


def _no_such_route(request: Request, error: HTTPException) -> Response:
    offered = "GET /v1/models, POST /v1/chat/completions, POST /v1/completions and POST /v1/moderations"
    return refuse(Refusal(f"{error.detail}. This server offers {offered}.", status=error.status_code))
