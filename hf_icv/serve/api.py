"""The routes of OpenAI's API."""

import asyncio
import json
import logging
import time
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
from hf_icv.serve.moderation import moderate
from hf_icv.serve.replies import Reply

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
        about = catalog.base_id if catalog.is_base(name) else catalog.steered.steering_config[name].description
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
        request, jobs = await engine.prepare(partial(kind.read, catalog), body)
        reply, pieces = Reply(catalog, request, jobs), engine.stream(*jobs)
        first = await anext(pieces)  # so that a full queue is a status, and not an event
        if request.stream:
            return _Events(_events(reply, first, pieces), pieces)
        async with aclosing(pieces):
            async for piece in pieces:
                reply.add(piece)
        # Spelling out the log-probabilities of long prompts would hold up the other replies.
        whole = reply.whole() if jobs[0].top_log_probs is None else await asyncio.to_thread(reply.whole)
        return Response(json.dumps(whole), media_type="application/json")

    return api


class _Events(EventSourceResponse):
    """Frees the reply's place however the response ends, even before its first event."""

    def __init__(self, events: AsyncIterator[bytes], pieces: AsyncGenerator[Piece, None]) -> None:
        super().__init__(events, headers={"Cache-Control": "no-cache"})
        self._pieces = pieces

    async def __call__(self, *arguments: Any) -> None:
        async with aclosing(self._pieces):
            await super().__call__(*arguments)


async def _events(reply: Reply, first: Piece, pieces: AsyncIterator[Piece]) -> AsyncIterator[bytes]:
    try:
        for chunk in reply.chunks(first):
            yield _event(chunk)
        async for piece in pieces:
            for chunk in reply.chunks(piece):
                yield _event(chunk)
        for chunk in reply.last_chunks():
            yield _event(chunk)
    except Refusal as refusal:
        yield _event(refusal.body())
    except Exception:
        log.exception("A reply failed.")
        yield _event(_FAILED.body())
    yield format_sse_event(data_str="[DONE]")


def _event(data: dict[str, Any]) -> bytes:
    return format_sse_event(data_str=json.dumps(data))


def _no_such_route(request: Request, error: HTTPException) -> Response:
    offered = "GET /v1/models, POST /v1/chat/completions, POST /v1/completions and POST /v1/moderations"
    return refuse(Refusal(f"{error.detail}. This server offers {offered}.", status=error.status_code))
