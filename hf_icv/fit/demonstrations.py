"""Check users' demonstrations and bring their several forms into one."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from hf_icv.tokens.prompts import Prompt, is_messages

Pairs: TypeAlias = Iterable[Sequence[Any] | Mapping[str, Any]]


_FORMS = "(source, target), (prompt, source, target), or a mapping with those keys"


class Demonstration(NamedTuple):
    prompt: Prompt | None
    source: str
    target: str


class Unpaired(NamedTuple):
    sources: list[str]
    targets: list[str]


Demonstrations: TypeAlias = list[Demonstration] | Unpaired


def check_demonstrations(
    pairs: Pairs | None, sources: Iterable[str] | None, targets: Iterable[str] | None
) -> Demonstrations:
    """Whichever of the two forms was given."""
    if pairs is None and sources is not None and targets is not None:
        return Unpaired(_check_texts(sources, "sources"), _check_texts(targets, "targets"))
    if pairs is None or sources is not None or targets is not None:
        raise ValueError("Give the demonstrations either as pairs, or as both sources= and targets=.")
    return check_pairs(pairs)


def check_pairs(pairs: Pairs) -> list[Demonstration]:
    if isinstance(pairs, str | Mapping) or not isinstance(pairs, Iterable):
        raise TypeError(
            f"pairs must be an iterable of {_FORMS}, not a {type(pairs).__name__}. "
            "For a file, use read_pairs(path); for a DatasetDict, pick a split."
        )
    demonstrations = [_check_pair(pair, f"pairs[{index}]") for index, pair in enumerate(pairs)]
    if not demonstrations:
        raise ValueError("There are no demonstrations. Give at least one (source, target) pair.")
    if all(pair.source == pair.target for pair in demonstrations):
        raise ValueError(
            "Every source is equal to its target, so there is no difference to steer by. "
            "Each target should be its source rewritten in the style that you want."
        )
    return demonstrations


def _check_texts(texts: Iterable[str], name: str) -> list[str]:
    if isinstance(texts, str):
        raise TypeError(f"{name} must be a list of texts, not one string. Put it in a list.")
    checked = [_check_text(text, f"{name}[{index}]") for index, text in enumerate(texts)]
    if not checked:
        raise ValueError(f"There are no demonstrations in {name}. Give at least one text.")
    return checked


def are_replies(pairs: Demonstrations) -> bool:
    """Whether most of the demonstrations answer a prompt."""
    return not isinstance(pairs, Unpaired) and 2 * sum(pair.prompt is not None for pair in pairs) > len(pairs)


def check_prompts(prompts: Iterable[Prompt]) -> list[Prompt]:
    if isinstance(prompts, str):
        raise TypeError("prompts must be a list of prompts, not one string. Put it in a list.")
    if is_messages(prompts):
        raise TypeError("prompts must be a list of prompts, not the messages of one chat. Put the chat in a list.")
    checked = [_check_prompt(prompt, f"prompts[{index}]") for index, prompt in enumerate(prompts)]
    if not checked:
        raise ValueError("prompts is empty. Give a few prompts like the ones that you will use.")
    return checked


def _check_prompt(prompt: Any, where: str) -> Prompt:
    return list(prompt) if is_messages(prompt) else _check_text(prompt, where)


def _check_pair(pair: Any, where: str) -> Demonstration:
    if isinstance(pair, Mapping):
        if not {"source", "target"} <= pair.keys():
            raise ValueError(f"{where} has the keys {list(pair)}. Rename them to 'source' and 'target'.")
        prompt, source, target = pair.get("prompt"), pair["source"], pair["target"]
    elif isinstance(pair, Sequence) and not isinstance(pair, str) and len(pair) in (2, 3):
        prompt, source, target = (None, *pair)[-3:]
    else:
        raise ValueError(f"{where} is {reprlib.repr(pair)}. Each demonstration must be {_FORMS}.")
    return Demonstration(
        None if prompt is None else _check_prompt(prompt, f"The prompt of {where}"),
        _check_text(source, f"The source of {where}"),
        _check_text(target, f"The target of {where}"),
    )


def _check_text(text: Any, where: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{where} is {reprlib.repr(text)}, not a string. Give it a text, or remove it.")
    if not text.strip():
        raise ValueError(f"{where} is empty. Give it a text, or remove it.")
    return text
