"""`Refusal`: what a request did wrong, in words for whoever sent it."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Refusal(ValueError):
    message: str
    param: str | None = None
    code: str | None = None
    status: int = 400

    def __str__(self) -> str:
        return self.message

    def body(self) -> dict[str, Any]:
        """As OpenAI's API reports an error."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}
