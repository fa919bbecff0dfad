"""Apply a tokenizer's chat template as generation does, and notice when it loses or refuses something."""

import copy
import inspect
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from jinja2 import TemplateError

from hf_icv.models.core import Tokenizer

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Prompt: TypeAlias = str | Messages

_MARK = "HFICVMARK"
_HELLO = [{"role": "user", "content": "Hello"}]


def is_messages(value: Any) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(isinstance(turn, Mapping) and "role" in turn and "content" in turn for turn in value)
    )


def as_turns(prompt: Prompt) -> list[Mapping[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


class TemplateRefusal(ValueError):
    """The chat template raised, or would not show the model what it was given."""


class Framing(NamedTuple):
    """What a template puts around a reply."""

    before: str
    """The generation prompt."""
    reply: str
    """As the model would write it after that."""
    after: str
    """What the template writes next, up to the following turn's text."""


def has_chat_template(tokenizer: Tokenizer) -> bool:
    """Whether the tokenizer can chat. Some do so in code of their own, with no template to show."""
    if renders_text(tokenizer):
        return True
    with suppress(AttributeError, ValueError, NotImplementedError):
        return bool(tokenizer.apply_chat_template(_HELLO, add_generation_prompt=True))
    return False


def renders_text(tokenizer: Tokenizer) -> bool:
    """Whether a chat becomes text before it becomes tokens, as it does under a Jinja template."""
    return bool(getattr(tokenizer, "chat_template", None))


def check_template_kwargs(options: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """A copy that can be saved. It holds a template's variables, and nothing that changes how it is run."""
    if options is None:
        return None
    try:
        checked: dict[str, Any] = json.loads(json.dumps({**options}, allow_nan=False))
    except (TypeError, ValueError):
        raise TypeError(
            f"chat_template_kwargs must map names to JSON values, like {{'enable_thinking': False}}, not {options!r}."
        ) from None
    reserved = inspect.signature(Tokenizer.apply_chat_template).parameters.keys() - {"tools", "documents"}
    if clash := checked.keys() & {*reserved, "messages", "conversations"}:
        raise ValueError(f"chat_template_kwargs is for a template's own variables, and {min(clash)!r} is not one.")
    return checked or None


def with_template_kwargs(tokenizer: Tokenizer, *layers: Mapping[str, Any] | None) -> Tokenizer:
    """A shallow copy of the tokenizer whose chat template gets these variables. Later ones win, and a call's own."""
    options = {name: value for layer in layers for name, value in (check_template_kwargs(layer) or {}).items()}
    if not options:
        return tokenizer
    bound = copy.copy(tokenizer)
    vars(bound)["apply_chat_template"] = partial(tokenizer.apply_chat_template, **options)
    return bound


def prompt_ids(tokenizer: Tokenizer, turns: Messages) -> tuple[int, ...]:
    """The tokens after which the model writes its reply."""
    turns = _as_shown(tokenizer, turns) if renders_text(tokenizer) else turns
    return tuple(_apply(tokenizer, turns, add_generation_prompt=True, tokenize=True, return_dict=False))


def frame_reply(tokenizer: Tokenizer, turns: Messages, reply: str) -> Framing:
    """A finished chat may render the reply in another way than it was generated, so it is only consulted."""
    shown = _as_shown(tokenizer, turns)
    shape = _in_parts if _has_parts(shown) else list

    def finished(*texts: str) -> str:
        roles = zip(("assistant", "user"), texts, strict=False)
        return _render(tokenizer, [*shown, *shape([{"role": role, "content": text} for role, text in roles])])

    before = _render(tokenizer, shown, add_generation_prompt=True)
    opening, _, closing = finished(_MARK).rpartition(_MARK)
    if reply != reply.strip() and finished(reply) == finished(reply.strip()):  # the template trims
        reply = reply.strip()
    if opening.startswith(before) and (gap := opening[len(before) :]).isspace():
        reply = gap + reply
    if not closing.strip():  # then the turn ends where the next one begins
        closing = finished(_MARK, _MARK).partition(_MARK)[2].partition(_MARK)[0]
    return Framing(before, reply, closing)


def _as_shown(tokenizer: Tokenizer, turns: Messages) -> Messages:
    """The turns in the form in which the template shows them all: as they are, or with content as parts."""
    marked = [{**turn, "content": f"{_MARK}{index}x"} for index, turn in enumerate(turns)]
    refusals = []
    for shape in (list, _in_parts):
        try:
            text = _render(tokenizer, shape(marked), add_generation_prompt=True)
        except TemplateRefusal as refusal:
            refusals.append(refusal)
            continue
        # Many templates leave out parts of earlier replies on purpose.
        lost = [turn["role"] for turn in marked if turn["role"] in ("system", "user") and turn["content"] not in text]
        if not lost:
            return shape(turns)
        refusals.append(
            TemplateRefusal(
                f"The chat template drops the {lost[0]} turn of a prompt, so the model would never see it. "
                "Move that text into a turn that the template shows, or mend tokenizer.chat_template."
            )
        )
    raise refusals[0]


def _in_parts(turns: Messages) -> list[Mapping[str, Any]]:
    return [
        {**turn, "content": [{"type": "text", "text": turn["content"]}]} if isinstance(turn["content"], str) else turn
        for turn in turns
    ]


def _has_parts(turns: Messages) -> bool:
    return all(isinstance(turn["content"], list) for turn in turns)


def _render(tokenizer: Tokenizer, turns: Messages, **options: Any) -> str:
    return str(_apply(tokenizer, turns, tokenize=False, **options))


def _apply(tokenizer: Tokenizer, turns: Messages, **options: Any) -> Any:
    try:
        return tokenizer.apply_chat_template([dict(turn) for turn in turns], **options)
    except (TemplateError, TypeError, ValueError) as error:
        raise TemplateRefusal(
            f"The chat template refused a chat with the roles {', '.join(str(turn['role']) for turn in turns)}: "
            f"{str(error).rstrip('.')}. Change the prompt, or give what the template needs in chat_template_kwargs."
        ) from error


def question_of(prompt: Prompt) -> str:
    """The text of the prompt's last turn."""
    return str(as_turns(prompt)[-1]["content"])


def instructed(prompt: Prompt, instruction: str, chat: bool) -> Prompt:
    """The prompt with an instruction: before a plain text, and after a chat's last turn."""
    if isinstance(prompt, str) and not chat:
        return f"{instruction}\n\n{prompt}"
    # In the user's turn, since some templates have no system role.
    *earlier, last = as_turns(prompt)
    return [*earlier, {**last, "content": f"{last['content']}\n\n{instruction}"}]


def showable(tokenizer: Tokenizer, turns: Messages) -> Messages:
    """The turns, with a system prompt put into the first user's turn if the template has no place for it."""
    if turns[0]["role"] != "system" or len(turns) == 1:
        return turns
    try:
        prompt_ids(tokenizer, turns)
    except TemplateRefusal:
        system, first, *rest = turns
        return [{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest]
    return turns
