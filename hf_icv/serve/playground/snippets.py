"""Code that sends a request again."""

import json
import pprint
import shlex
from typing import Any

_OURS = ("steering", "decay")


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
