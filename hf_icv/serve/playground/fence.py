"""`Fence`: keep Gradio to what the page needs. Left alone, it would fetch URLs that a request names."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hf_icv.serve.errors import Refusal
from hf_icv.serve.guard import refuse

_PAGE = re.compile(
    r"/|/config|/theme\.css|/favicon\.ico|/(assets|static|svelte)/.+"
    r"|/gradio_api/(info|app_id|heartbeat/\w+|queue/join|queue/data)"
)
_UPLOADS = ("/gradio_api/upload", "/gradio_api/upload_progress")
_FILE = "/gradio_api/file="
# Gradio's scripts need to be inline and evaluated. What matters is that the browser asks no other host for anything,
# and that no other site frames the page to lure a visitor's clicks.
_POLICY = (
    b"content-security-policy",
    b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'self'",
)


@dataclass
class Fence:
    app: ASGIApp
    folder: Path
    """The only one whose files a request may name."""
    uploads: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), _POLICY]
            await send(message)

        app = self.app
        try:
            if scope["type"] == "http":
                self._check(scope["path"], scope["body"])
        except Refusal as refusal:
            app = refuse(refusal)
        await app(scope, receive, send_with_policy)

    def _check(self, route: str, body: bytes) -> None:
        if route.startswith(_FILE):
            self._check_file({"path": route.removeprefix(_FILE)})
        elif self.uploads and route in _UPLOADS:
            return
        elif not _PAGE.fullmatch(route):
            raise Refusal("There is no such page. The playground is at /, and the API under /v1.", status=404)
        try:
            json.loads(body or "null", object_hook=self._check_file)
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
            raise Refusal("The body is not valid JSON.") from None

    def _check_file(self, item: dict[str, Any]) -> None:
        path = Path(str(item.get("path", self.folder)))
        if ".." in path.parts or not path.is_relative_to(self.folder):
            raise Refusal("A request may name only files that were uploaded or made here.", status=403)
