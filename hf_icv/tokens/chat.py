"""Apply a tokenizer's chat template as generation does, and notice when it loses or refuses something."""

import copy
import difflib
import inspect
import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

from jinja2 import Environment, TemplateError, TemplateSyntaxError

from hf_icv.tokens.prompts import TAGS, Messages, extended, question_of, split_thought
from hf_icv.tokens.tokenizing import BREAK, Tokenizer

MARK = "HFICVMARK"
"""Stands in for a text, to see what a template does with it."""
_MARKER = re.compile(r"\s*(<[^<>\s]{1,40}>|\[[A-Z_]{1,40}\])")
_HELLO = [{"role": "user", "content": "Hello"}]


class TemplateRefusal(ValueError):
    """The chat template raised, or would not show the model what it was given."""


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


def template_variables(tokenizer: Tokenizer) -> frozenset[str]:
    """The names that the tokenizer's templates use."""
    templates = getattr(tokenizer, "chat_template", None) or ""
    return frozenset().union(*map(_names_in, templates.values() if isinstance(templates, dict) else [templates]))


@lru_cache(16)
def _names_in(template: str) -> frozenset[str]:
    try:
        tokens = list(Environment().lex(template))
    except TemplateSyntaxError:  # which rendering reports
        return frozenset()
    return frozenset(name for (*_, before), (_, kind, name) in pairwise(tokens) if kind == "name" and before != ".")


def refuse_unknown_variables(tokenizer: Tokenizer, options: Mapping[str, Any] | None) -> None:
    """A template ignores what it does not read, so a misspelt name would do nothing."""
    if not options or (not renders_text(tokenizer) and has_chat_template(tokenizer)):
        return
    known = template_variables(tokenizer)
    if unknown := next((name for name in options if name not in known), None):
        meant = difflib.get_close_matches(unknown, known, 1, 0.7)
        raise ValueError(
            f"chat_template_kwargs has {unknown!r}, which this model's chat template does not read, so it would do "
            f"nothing. {f'Did you mean {meant[0]!r}?' if meant else 'Leave it out.'}"
        )


def with_template_kwargs(tokenizer: Tokenizer, *layers: Mapping[str, Any] | None) -> Tokenizer:
    """A shallow copy of the tokenizer whose chat template gets these variables. Later ones win, and a call's own."""
    options = {name: value for layer in layers for name, value in (check_template_kwargs(layer) or {}).items()}
    if not options:
        return tokenizer
    bound = copy.copy(tokenizer)
    options = getattr(tokenizer.apply_chat_template, "keywords", {}) | options
    vars(bound)["apply_chat_template"] = partial(type(bound).apply_chat_template, bound, **options)
    return bound


def text_tokenizer(
    given: Tokenizer, *saved: Mapping[str, Any] | None, asked: Mapping[str, Any] | None = None
) -> Tokenizer:
    """A user's tokenizer, or the one in a processor under the processor's template, `with_template_kwargs`.

    The variables that a user `asked` for go on top of `saved` ones, and the template must read them.
    """
    if isinstance(inner := getattr(given, "tokenizer", None), Tokenizer) and not isinstance(given, Tokenizer):
        template, given = given.chat_template, copy.copy(inner)
        given.chat_template = template or inner.chat_template
    refuse_unknown_variables(given, check_template_kwargs(asked))
    return with_template_kwargs(given, *saved, asked)


def prompt_ids(tokenizer: Tokenizer, turns: Messages, *, finished: bool = False) -> tuple[int, ...]:
    """The tokens after which the model writes its reply, or if the chat is `finished` those of its turns alone.

    A marker such as `<|im_end|>` in a message stays text, so that no message can begin a turn of its own.
    """
    options = {"add_generation_prompt": not finished, "tokenize": True, "return_dict": False}
    turns = [{**turn, "content": turn["content"].replace(BREAK, "")} for turn in map(_for_template, turns)]
    if not renders_text(tokenizer):
        return tuple(_apply(tokenizer, turns, **options))
    return tuple(_apply(tokenizer, as_shown(tokenizer, turns), sanitize_control_tokens=True, **options))


def question_ids(tokenizer: Tokenizer, questions: Sequence[str]) -> list[tuple[int, ...]]:
    """`prompt_ids` of each as a user's turn, under a template that renders text."""
    shape = _in_parts if isinstance(as_shown(tokenizer, _HELLO)[0]["content"], list) else list
    chats = [shape([{"role": "user", "content": text.replace(BREAK, "")}]) for text in questions]
    options = {"add_generation_prompt": True, "return_dict": False, "sanitize_control_tokens": True}
    return list(map(tuple, tokenizer.apply_chat_template(chats, **options))) if chats else []  # type: ignore[arg-type]


def render(tokenizer: Tokenizer, turns: Messages, *, add_generation_prompt: bool = False) -> str:
    """The chat as text, once the template is known to show all of it."""
    return render_as_is(tokenizer, as_shown(tokenizer, turns), add_generation_prompt=add_generation_prompt)


def as_shown(tokenizer: Tokenizer, turns: Messages) -> Messages:
    """The turns in the form in which the template shows them all: with content as text, or as parts."""
    turns = [_with_thought_apart(tokenizer, _for_template(turn)) for turn in turns]
    marked, marks = _marked(turns)
    refusals = []
    for shape in (list, _in_parts):
        try:
            text = render_as_is(tokenizer, shape(marked), add_generation_prompt=turns[-1]["role"] != "assistant")
        except TemplateRefusal as refusal:
            refusals.append(refusal)
            continue
        shown = set(re.findall(rf"{MARK}\d+x", text))
        if (lost := next((what for mark, what in marks.items() if mark not in shown), None)) is None:
            return shape(turns)
        refusals.append(
            TemplateRefusal(
                f"The chat template drops the {lost} of a prompt, so the model would never see it. "
                "Move that text into a turn that the template shows, or mend tokenizer.chat_template."
            )
        )
    raise refusals[0]


def _marked(turns: Messages) -> tuple[Messages, dict[str, str]]:
    """The turns with a mark for each thing that must be shown, and what each mark stands for."""
    marks: dict[str, str] = {}

    def mark(what: str) -> str:
        marks[name := f"{MARK}{len(marks)}x"] = what
        return name

    def renamed(entry: Mapping[str, Any], what: str) -> dict[str, Any]:
        if "function" not in entry:
            return {**entry, "name": mark(what)}
        return {**entry, "function": renamed(entry["function"], what)}

    marked = []
    for turn in turns:
        changes: dict[str, Any] = {
            key: [renamed(entry, key) for entry in turn[key]] for key in ("tools", "tool_calls") if turn.get(key)
        }
        if turn["role"] != "assistant":  # many templates leave out parts of earlier replies on purpose
            changes["content"] = mark(f"{turn['role']} turn")
        marked.append({**turn, **changes})
    return marked, marks


def _for_template(turn: Mapping[str, Any]) -> dict[str, Any]:
    """An OpenAI message as templates take it: with one text as its content, and its calls' arguments decoded."""
    content = turn.get("content") or ""
    parts = content if isinstance(content, list) else ()
    if media := next((part for part in parts if isinstance(part, Mapping) and "text" not in part), None):
        raise ValueError(
            f"A prompt has a part of the type {media.get('type')!r}, but fitting and measuring read text alone. "
            "Describe it in words. An adapter that was fitted on text steers replies about images too."
        )
    calls = {"tool_calls": list(map(_with_decoded_arguments, turn["tool_calls"]))} if turn.get("tool_calls") else {}
    return {**turn, "content": question_of([turn]), **calls}


def _with_decoded_arguments(call: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(arguments := call.get("function", {}).get("arguments"), str):
        return call
    try:
        return {**call, "function": {**call["function"], "arguments": json.loads(arguments or "{}")}}
    except json.JSONDecodeError as error:
        raise ValueError(f"The arguments {reprlib.repr(arguments)} in tool_calls are not JSON ({error}).") from None


def _with_thought_apart(tokenizer: Tokenizer, turn: Mapping[str, Any]) -> Mapping[str, Any]:
    """A template that knows of thoughts decides whether an earlier one is shown."""
    if turn["role"] != "assistant" or not any(tag in str(tokenizer.chat_template) for tag in TAGS.values()):
        return turn
    thought, answer = split_thought(turn["content"])
    return turn if thought is None else {**turn, "content": answer, "reasoning_content": thought}


def _in_parts(turns: Messages) -> list[Mapping[str, Any]]:
    return [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in turns]


def render_as_is(tokenizer: Tokenizer, turns: Messages, **options: Any) -> str:
    """For turns that `as_shown` has given."""
    return str(_apply(tokenizer, turns, tokenize=False, **options))


def _apply(tokenizer: Tokenizer, turns: Messages, **options: Any) -> Any:
    if tools := [tool for turn in turns for tool in turn.get("tools") or ()]:
        options["tools"] = tools
    messages = [{key: value for key, value in turn.items() if key != "tools"} for turn in turns]
    try:
        return tokenizer.apply_chat_template(messages, **options)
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
        return [{**system, **extended(first, before=f"{question_of([system])}\n\n")}, *rest]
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
            return render_as_is(tokenizer, turns, add_generation_prompt=True)
    return ""
