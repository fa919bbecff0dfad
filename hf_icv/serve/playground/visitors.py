"""`Visitors`: what the server holds for each browser, so that it outlives a page and its connection."""

import hashlib
from collections import OrderedDict
from dataclasses import dataclass, field

import gradio as gr

from hf_icv.serve.playground.conversation import Conversation
from hf_icv.serve.playground.fit import Fit

_COOKIE = "hf_icv_visitor"  # which browser.js sets
_MOST_VISITORS = 1024


@dataclass
class Visitor:
    id: str
    """A digest of their cookie, so that the name of their folder does not let anyone pass for them."""
    conversation: Conversation = field(default_factory=Conversation)
    fit: Fit | None = None
    """The latest, whether it runs or has ended."""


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
