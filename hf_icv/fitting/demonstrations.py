"""Check users' demonstrations and bring their several forms into one."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from hf_icv.models.encoding import Encoded, Prompt, check_fits, encode_text, is_messages

Pairs: TypeAlias = Iterable[Sequence[Any] | Mapping[str, Any]]

LEAD_IN = "Then she wrote:"

_FORMS = "(source, target), (prompt, source, target), or a mapping with those keys"


class Demonstration(NamedTuple):
    prompt: Prompt | None
    source: str
    target: str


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
            "Each target should be its source rewritten in the manner that you want."
        )
    return demonstrations


def check_texts(texts: Iterable[str], name: str) -> list[str]:
    if isinstance(texts, str):
        raise TypeError(f"{name} must be a list of texts, not one string. Put it in a list.")
    checked = [_check_text(text, f"{name}[{index}]") for index, text in enumerate(texts)]
    if not checked:
        raise ValueError(f"There are no demonstrations in {name}. Give at least one text.")
    return checked


def are_replies(pairs: Sequence[Demonstration]) -> bool:
    """Whether most of the pairs answer a prompt."""
    return 2 * sum(pair.prompt is not None for pair in pairs) > len(pairs)


def check_prompt(prompt: Any, where: str) -> Prompt:
    return list(prompt) if is_messages(prompt) else _check_text(prompt, where)


def encode_pairs(
    tokenizer: Any, pairs: Sequence[Demonstration], context: int | None, lead_in: str | None, *, end_turn: bool = False
) -> list[tuple[Encoded, Encoded]]:
    encoded = []
    for index, pair in enumerate(pairs):
        prompt, chat = pair.prompt or lead_in, pair.prompt is not None
        source, target = (encode_text(tokenizer, text, prompt, chat=chat, end_turn=end_turn) for text in pair[1:])
        check_fits(len(source.ids), context, f"The source of pairs[{index}]")
        check_fits(len(target.ids), context, f"The target of pairs[{index}]")
        encoded.append((source, target))
    if all(source == target for source, target in encoded):
        raise ValueError(
            "Every source gives the same tokens as its target, so the model sees no difference. "
            "Check that the tokenizer belongs to the model, and keeps what differs, such as case."
        )
    return encoded


def encode_unpaired(
    tokenizer: Any, sources: Iterable[str], targets: Iterable[str], context: int | None, lead_in: str | None
) -> list[list[Encoded]]:
    sides = []
    for name, texts in (("sources", sources), ("targets", targets)):
        sides.append([encode_text(tokenizer, text, lead_in, chat=False) for text in check_texts(texts, name)])
        for index, text in enumerate(sides[-1]):
            check_fits(len(text.ids), context, f"{name}[{index}]")
    if sorted(sides[0]) == sorted(sides[1]):
        raise ValueError(
            "sources and targets hold the same texts, so there is no difference to steer by. "
            "Give targets in the manner that you want, and sources without it."
        )
    return sides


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
        None if prompt is None else check_prompt(prompt, f"The prompt of {where}"),
        _check_text(source, f"The source of {where}"),
        _check_text(target, f"The target of {where}"),
    )


def _check_text(text: Any, where: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{where} is {reprlib.repr(text)}, not a string. Give it a text, or remove it.")
    if not text.strip():
        raise ValueError(f"{where} is empty. Give it a text, or remove it.")
    return text
