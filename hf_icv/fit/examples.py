"""Check users' demonstrations and prompts, bring their several forms into one, and tokenize them for a model."""

import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from hf_icv.backbone.layout import Layout
from hf_icv.backbone.tasks import Task
from hf_icv.passes.capture import Read
from hf_icv.tokens.chat import is_templated
from hf_icv.tokens.encoding import Encoded, Exchange, Reply, answer_opening, as_chat
from hf_icv.tokens.prompts import Prompt, is_messages
from hf_icv.tokens.tokenizing import Tokenizer

Pairs: TypeAlias = Iterable[Sequence[Any] | Mapping[str, Any]]


_FORMS = "(source, target), (prompt, source, target), or a mapping with those keys"
LEAD_IN = "Then she wrote:"
"""Keeps a text with no prompt off the first position, whose activations are huge in many models."""

_SOME_TEMPLATE = re.compile(r"<\|\w+\|>|(<s>)? ?\[INST\]|(<bos>)?<start_of_turn>")


class Demonstration(NamedTuple):
    prompt: Prompt | None
    source: str
    target: str


class Unpaired(NamedTuple):
    sources: list[str]
    targets: list[str]


Demonstrations: TypeAlias = list[Demonstration] | Unpaired


class Instructions(NamedTuple):
    """The wordings of what strength 1 should follow, and of what −1 should."""

    wordings: tuple[str, ...]
    opposites: tuple[str, ...] = ()


def check_instructions(instruction: str | Iterable[str], opposite: str | Iterable[str] | None) -> Instructions:
    wordings = _check_wordings(instruction, "instruction")
    opposites = () if opposite is None else _check_wordings(opposite, "opposite")
    if both := next((text for text in wordings if text in opposites), None):
        raise ValueError(f"{reprlib.repr(both)} is both an instruction and an opposite. Make the two sides differ.")
    return Instructions(wordings, opposites)


def _check_wordings(given: Any, name: str) -> tuple[str, ...]:
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str | Mapping | set) else [given]
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise ValueError(
            f"{name} must be a sentence such as 'Talk like a pirate.', or a list of them, not {reprlib.repr(given)}."
        )
    return tuple(text.strip() for text in texts)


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


@dataclass(frozen=True)
class Examples:
    """What a vector is fitted on."""

    sources: list[Reply]
    targets: list[Reply]
    paired: bool
    """Whether each target is the source at its index, rewritten."""

    def pairs(self, *, closed: bool) -> list[tuple[Encoded, Encoded]]:
        """Each source with its target. If `closed`, a chat reply has the marker that ends its turn."""
        both = zip(self.sources, self.targets, strict=True)
        return [(source.closed, target.closed) if closed else (source.text, target.text) for source, target in both]


def reads_first_position(replies: Iterable[Reply], read: Read) -> bool:
    """Whether the texts need `LEAD_IN`. Then all get it, so that they still differ in nothing else."""
    return any(reply.text.start == 0 and (read == "mean" or len(reply.text.ids) == 1) for reply in replies)


def encode_examples(
    tokenizer: Tokenizer, given: Demonstrations, layout: Layout, lead_in: str | None, *, closed: bool = True
) -> Examples:
    """`lead_in` goes before each text that has no prompt. If `closed`, the end of a turn must fit the context too."""

    def encode(texts: Sequence[Exchange], what: str) -> list[Reply]:
        replies = encode_after_lead_in(tokenizer, layout.task, texts, lead_in)
        for index, reply in enumerate(replies):
            whole = reply.closed if closed else reply.text
            layout.check_room(whole.start, len(whole.own + whole.tail), f"{what}[{index}]")
        return replies

    if isinstance(given, Unpaired):
        sources = encode([(None, text) for text in given.sources], "sources")
        targets = encode([(None, text) for text in given.targets], "targets")
        if sorted(sources) == sorted(targets):
            raise ValueError(
                "sources and targets hold the same texts, so there is no difference to steer by. "
                "Give targets in the style that you want, and sources without it."
            )
        return Examples(sources, targets, paired=False)
    sources = encode([(pair.prompt, pair.source) for pair in given], "The source of pairs")
    targets = encode([(pair.prompt, pair.target) for pair in given], "The target of pairs")
    if all(source.text.own == target.text.own for source, target in zip(sources, targets, strict=True)):
        raise ValueError(
            "Every source gives the same tokens as its target, so the model sees no difference. "
            "A thought does not count. "
            "Check that the tokenizer belongs to the model, and keeps what differs, such as case."
        )
    return Examples(sources, targets, paired=True)


def encode_after_lead_in(
    tokenizer: Tokenizer, task: Task, texts: Sequence[Exchange], lead_in: str | None
) -> list[Reply]:
    """Each text after its prompt, or else after the lead-in."""

    def in_context(prompt: Prompt | None, text: str) -> Exchange:
        if prompt is not None:
            return as_chat(tokenizer, prompt), text
        if not task.has_encoder and is_templated(tokenizer, text):  # it is the model's whole input
            # In a file with one text a line, such as llama.cpp's, line breaks are spelled out.
            return None, text.lstrip() if "\n" in text else text.lstrip().replace("\\n", "\n")
        if _SOME_TEMPLATE.match(text):
            raise ValueError(
                f"The text {reprlib.repr(text)} carries the chat template of another model, whose markers this one "
                "would read as words. Remove them, or give the texts as (prompt, source, target)."
            )
        return lead_in, text

    def past_first_marker(prompt: Prompt | None, text: str, reply: Reply) -> Reply:
        skips = prompt is None and not reply.text.start and len(reply.text.ids) > 1 and is_templated(tokenizer, text)
        return reply._replace(text=reply.text._replace(start=1)) if skips else reply

    exchanges = [in_context(*text) for text in texts]
    replies = zip(exchanges, task.encode(tokenizer, exchanges), strict=True)
    return [past_first_marker(*exchange, reply) for exchange, reply in replies]


def encode_prompts(
    tokenizer: Tokenizer,
    prompts: Iterable[Prompt],
    layout: Layout,
    *,
    chat: bool,
    new_tokens: int,
    thinks: bool = False,
) -> list[tuple[int, ...]]:
    """Check and tokenize prompts, which must leave room in the model's context for `new_tokens`.

    Unless it `thinks`, a reasoning model's new tokens are those of its answer.
    """
    answers = new_tokens > 0 and not thinks and not layout.task.has_encoder
    encoded = [
        layout.task.encode_prompt(tokenizer, prompt, chat=chat)
        + (answer_opening(tokenizer, prompt, chat=chat) if answers else ())
        for prompt in check_prompts(prompts)
    ]
    for index, ids in enumerate(encoded):
        layout.check_room(len(ids), new_tokens, f"prompts[{index}] with {new_tokens} new tokens")
    return encoded
