"""Apply a tokenizer's chat template as generation does, and notice when it loses or refuses something."""

import copy
import inspect
import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from jinja2 import TemplateError

from hf_icv.models.core import Tokenizer
from hf_icv.models.prompts import Messages, extended, question_of
from hf_icv.models.tokenizing import tokenize, tokenized_ahead

_MARK = "HFICVMARK"
_MARKER = re.compile(r"\s*(<[^<>\s]{1,40}>|\[[A-Z_]{1,40}\])")
_HELLO = [{"role": "user", "content": "Hello"}]


class TemplateRefusal(ValueError):
    """The chat template raised, or would not show the model what it was given."""


class Framing(NamedTuple):
    """What a template puts around a reply."""

    before: str
    reply: str
    after: str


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
    options = getattr(tokenizer.apply_chat_template, "keywords", {}) | options
    vars(bound)["apply_chat_template"] = partial(type(bound).apply_chat_template, bound, **options)
    return bound


def text_tokenizer(given: Tokenizer, *layers: Mapping[str, Any] | None) -> Tokenizer:
    """A user's tokenizer, or the one in a processor under the processor's template, `with_template_kwargs`."""
    if isinstance(inner := getattr(given, "tokenizer", None), Tokenizer) and not isinstance(given, Tokenizer):
        template, given = given.chat_template, copy.copy(inner)
        given.chat_template = template or inner.chat_template
    return with_template_kwargs(given, *layers)


def prompt_ids(tokenizer: Tokenizer, turns: Messages, *, finished: bool = False) -> tuple[int, ...]:
    """The tokens after which the model writes its reply, or if the chat is `finished` those of its turns alone."""
    parts = (part for turn in turns if isinstance(turn["content"], list) for part in turn["content"])
    if media := next((part for part in parts if isinstance(part, Mapping) and "text" not in part), None):
        raise ValueError(
            f"A prompt has a part of the type {media.get('type')!r}, but fitting and measuring read text alone. "
            "Describe it in words. An adapter that was fitted on text steers replies about images too."
        )
    turns = _as_shown(tokenizer, turns) if renders_text(tokenizer) else turns
    return tuple(_apply(tokenizer, turns, add_generation_prompt=not finished, tokenize=True, return_dict=False))


def question_ids(tokenizer: Tokenizer, questions: Sequence[str]) -> list[tuple[int, ...]]:
    """`prompt_ids` of each as a user's turn, under a template that renders text."""
    shape = _in_parts if isinstance(_as_shown(tokenizer, _HELLO)[0]["content"], list) else list
    texts = [
        _render(tokenizer, shape([{"role": "user", "content": text}]), add_generation_prompt=True) for text in questions
    ]
    with tokenized_ahead(tokenizer, texts, special=False):
        return [tokenize(tokenizer, text, special=False).ids for text in texts]


def render_chat(tokenizer: Tokenizer, turns: Messages) -> str:
    """The text that a model is given: with the generation prompt, unless the last turn is a reply."""
    return _render(tokenizer, _as_shown(tokenizer, turns), add_generation_prompt=turns[-1]["role"] != "assistant")


def frame_reply(tokenizer: Tokenizer, turns: Messages, reply: str) -> Framing:
    """A finished chat may render the reply in another way than it was generated, so it is only consulted."""
    finished = partial(_render_finished, tokenizer, turns)
    before = _render(tokenizer, _as_shown(tokenizer, turns), add_generation_prompt=True)
    opening, _, closing = finished(_MARK).rpartition(_MARK)
    if reply != reply.strip() and finished(reply) == finished(reply.strip()):  # the template trims
        reply = reply.strip()
    if opening.startswith(before) and (gap := opening[len(before) :]).isspace():
        reply = gap + reply
    if not closing.strip():  # then the turn ends where the next one begins
        closing = finished(_MARK, _MARK).partition(_MARK)[2].partition(_MARK)[0]
    return Framing(before, reply, closing)


def frame_finished_reply(tokenizer: Tokenizer, turns: Messages, reply: str) -> Framing:
    """As a chat shows the reply once it is over. Searching for the reply could find it in the prompt."""
    marked, whole = (_render_finished(tokenizer, turns, text) for text in (_MARK, reply))
    before, found, after = marked.rpartition(_MARK)
    if not (found and whole.startswith(before) and whole.endswith(after)):
        raise ValueError(
            f"The chat template rewrites the reply {reprlib.repr(reply)}, so its tokens cannot be told from "
            "the template's. Remove the markup that the template reacts to, such as a reasoning tag."
        )
    return Framing(before, whole[len(before) : len(whole) - len(after)], after)


def _render_finished(tokenizer: Tokenizer, turns: Messages, *texts: str) -> str:
    """The turns, a reply, and perhaps the user's answer to that."""
    shown = _as_shown(tokenizer, turns)
    added = [{"role": role, "content": text} for role, text in zip(("assistant", "user"), texts, strict=False)]
    in_parts = all(isinstance(turn["content"], list) for turn in shown)
    return _render(tokenizer, [*shown, *(_in_parts(added) if in_parts else added)])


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


def showable(tokenizer: Tokenizer, turns: Messages) -> Messages:
    """The turns, with a system prompt put into the first user's turn if the template has no place for it."""
    if turns[0]["role"] != "system" or len(turns) == 1:
        return turns
    try:
        prompt_ids(tokenizer, turns)
    except TemplateRefusal:
        system, first, *rest = turns
        return [extended(first, before=f"{question_of([system])}\n\n"), *rest]
    return turns


def is_templated(tokenizer: Tokenizer, text: str) -> bool:
    """Whether a text begins as the model's input does: with its BOS, or with one of its chat template's markers."""
    if (opening := _MARKER.match(text)) is None:
        return False
    if opening[1] == tokenizer.bos_token:
        return True
    return renders_text(tokenizer) and opening[1] in f"{tokenizer.chat_template}{_every_role(tokenizer)}"


def _every_role(tokenizer: Tokenizer) -> str:
    for turns in ([{"role": "system", "content": ""}, *_HELLO], _HELLO):
        with suppress(TemplateRefusal):
            return _render(tokenizer, turns, add_generation_prompt=True)
    return ""
