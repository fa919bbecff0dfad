"""Prompts as users give them: a string, or a list of chat messages."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

Messages: TypeAlias = Sequence[Mapping[str, Any]]
"""OpenAI's messages. The first may also hold the chat's `tools`."""
Prompt: TypeAlias = str | Messages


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
