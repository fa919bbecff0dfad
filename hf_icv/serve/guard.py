"""Middleware that stands between a request and the routes: other sites, the key, sizes, and clients that leave."""

import asyncio
import base64
import json
import secrets
from contextlib import suppress
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hf_icv.serve.access import Access
from hf_icv.serve.errors import Refusal

MAX_BODY_BYTES = 2**20


def refuse(refusal: Refusal, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(refusal.body()), refusal.status, headers, "application/json")


@dataclass
class CheckAccess:
    """Starlette's TrustedHostMiddleware sees no proxy's headers, and its CORSMiddleware lets a plain POST through."""

    app: ASGIApp
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] == "http":
                self.access.check(scope)
        except Refusal as refusal:
            return await refuse(refusal)(scope, receive, send)
        return await self.app(scope, receive, send)


@dataclass
class RequireKey:
    """As a bearer token, or as the password of any name, which a browser asks for."""

    app: ASGIApp
    key: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] != "lifespan" and scope["path"] != "/health" and not self._has_key(Headers(scope=scope)):
            message = "The API key is missing or wrong. It is the server's --api-key, or else the one that it printed."
            refusal = Refusal(message, code="invalid_api_key", status=401)
            app = refuse(refusal, {"WWW-Authenticate": 'Basic realm="The password is the API key", charset="UTF-8"'})
        await app(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, credentials = headers.get("authorization", "").encode("latin-1").partition(b" ")
        with suppress(ValueError):
            given = base64.b64decode(credentials).partition(b":")[2] if scheme.lower() == b"basic" else credentials
            return scheme.lower() in (b"basic", b"bearer") and secrets.compare_digest(given.strip(), self.key.encode())
        return False


@dataclass
class WholeBody:
    """Reads the body up to the limit, and keeps it in the scope. A call of the API ends when its client leaves."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        body, declared = bytearray(), int(Headers(scope=scope).get("content-length", 0))
        message: Message = {"more_body": True}
        while message.get("more_body") and max(declared, len(body)) <= MAX_BODY_BYTES:
            if (message := await receive())["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
        if max(declared, len(body)) > MAX_BODY_BYTES:
            too_large = Refusal(
                f"The request is over the limit of {MAX_BODY_BYTES:,} bytes.", code="too_large", status=413
            )
            return await refuse(too_large)(scope, receive, send)

        scope["body"] = bytes(body)
        unread: list[Message] = [{"type": "http.request", "body": scope["body"]}]
        left = asyncio.ensure_future(receive())

        async def replay() -> Message:
            return unread.pop() if unread else await asyncio.shield(left)

        answering = asyncio.ensure_future(self.app(scope, replay, send))
        if scope["path"].startswith("/v1/"):
            left.add_done_callback(lambda _: answering.cancel())
        try:
            await asyncio.wait([answering])
        finally:
            left.cancel()
            answering.cancel()
        return None if answering.cancelled() else answering.result()
