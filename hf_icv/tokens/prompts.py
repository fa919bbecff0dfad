"""Prompts as users give them, a string or a list of chat messages, and the thoughts in a reasoning model's replies."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

Messages: TypeAlias = Sequence[Mapping[str, Any]]
"""OpenAI's messages. The first may also hold the chat's `tools`."""
Prompt: TypeAlias = str | Messages
TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]"}
"""What opens a thought, and what closes it."""
_CLOSING = "|".join(map(re.escape, TAGS.values()))


def is_messages(value: Any) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(
            isinstance(turn, Mapping) and "role" in turn and turn.keys() & {"content", "tool_calls"} for turn in value
        )
    )


def as_turns(prompt: Prompt) -> list[Mapping[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def question_of(prompt: Prompt) -> str:
    """The text of the prompt's last turn."""
    content = as_turns(prompt)[-1].get("content") or ""
    return "".join(part.get("text", "") for part in content) if isinstance(content, list) else str(content)


def instructed(prompt: Prompt, instruction: str, chat: bool) -> Prompt:
    """The prompt with an instruction: before a plain text, and after a chat's last turn."""
    if isinstance(prompt, str) and not chat:
        return f"{instruction}\n\n{prompt}"
    # In the user's turn, since some templates have no system role.
    *earlier, last = as_turns(prompt)
    return [*earlier, extended(last, after=f"\n\n{instruction}")]


def extended(turn: Mapping[str, Any], before: str = "", after: str = "") -> dict[str, Any]:
    """The turn with more text, whether its content is a string or a list of parts."""
    if not isinstance(content := turn.get("content") or "", list):
        return {**turn, "content": f"{before}{content}{after}"}
    first, last = ([{"type": "text", "text": text}] if text else [] for text in (before, after))
    return {**turn, "content": [*first, *content, *last]}


def split_thought(reply: str) -> tuple[str | None, str]:
    """The thought, if there is one, and the answer. The opening tag may be missing, as a template often writes it."""
    opening = next(filter(reply.lstrip().startswith, TAGS), "")
    # With none, only a closing tag at the start of a line counts. Another is one that the reply speaks of.
    *thought, answer = re.split(_CLOSING if opening else rf"(?m)^(?:{_CLOSING})", reply, maxsplit=1)
    if thought:
        return thought[0].strip().removeprefix(opening).strip(), answer.lstrip()
    return (reply.strip().removeprefix(opening).strip(), "") if opening else (None, reply)


def open_thought(text: str) -> str | None:
    """The tag that would close the thought that `text` has just opened."""
    return next((closing for opening, closing in TAGS.items() if text.rstrip().endswith(opening)), None)
