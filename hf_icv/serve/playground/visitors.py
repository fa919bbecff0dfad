"""`Visitors`: what the server holds for each browser, so that it outlives a page and its connection."""

import hashlib
import re
import secrets
from collections import OrderedDict
from dataclasses import dataclass, field

import gradio as gr
from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hf_icv.serve.playground.conversation import Conversation
from hf_icv.serve.playground.fit import Fit
from hf_icv.serve.playground.pairs import Upload

_COOKIE = "hf_icv_visitor"
_COOKIE_SECONDS = 365 * 24 * 3600
_MOST_VISITORS = 1024


@dataclass
class Visitor:
    id: str
    """A digest of their cookie, so that the name of their folder does not let anyone pass for them."""
    conversation: Conversation = field(default_factory=Conversation)
    fit: Fit | None = None
    """The latest, whether it runs or has ended."""
    strengths: dict[str, float] = field(default_factory=dict)
    """Of their own adapters. These move from slider to slider, so the browser cannot keep them."""
    upload: Upload | None = None
    """The latest, for a page that loads. Each open page has its own."""


class Visitors:
    """It is used from one event loop. Those who have been away longest are forgotten first."""

    def __init__(self) -> None:
        self._known = OrderedDict[str, Visitor]()

    def of(self, request: gr.Request) -> Visitor:
        secret = dict(request.cookies).get(_COOKIE) or str(request.session_hash)  # a browser may refuse cookies
        digest = hashlib.sha256(secret.encode()).hexdigest()[:24]
        visitor = self._known.setdefault(digest, Visitor(digest))
        self._known.move_to_end(digest)
        if len(self._known) > _MOST_VISITORS:
            self._known.popitem(last=False)
        return visitor


@dataclass
class GiveCookie:
    """Middleware that sends a browser its secret with the page. Safari would drop a script's cookie after a week."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_cookie(message: Message) -> None:
            if message["type"] == "http.response.start":
                given = HTTPConnection(scope).cookies.get(_COOKIE, "")
                secret = given if re.fullmatch("[0-9a-f]{48}", given) else secrets.token_hex(24)
                cookie = f"{_COOKIE}={secret}; Max-Age={_COOKIE_SECONDS}; HttpOnly; SameSite=Lax"
                MutableHeaders(scope=message).append("set-cookie", cookie)
            await send(message)

        await self.app(scope, receive, send_with_cookie if scope.get("path") == "/" else send)
