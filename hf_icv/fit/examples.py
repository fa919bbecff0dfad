"""`Examples`: checked demonstrations, tokenized for one model."""

import re
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hf_icv.backbone.layout import Layout
from hf_icv.backbone.tasks import Task
from hf_icv.fit.demonstrations import Demonstrations, Unpaired, check_prompts
from hf_icv.passes.capture import Read
from hf_icv.tokens.chat import is_templated
from hf_icv.tokens.encoding import Encoded, Exchange, Reply, answer_opening, as_chat
from hf_icv.tokens.prompts import Prompt
from hf_icv.tokens.tokenizing import Tokenizer

LEAD_IN = "Then she wrote:"
"""Keeps a text with no prompt off the first position, whose activations are huge in many models."""

_SOME_TEMPLATE = re.compile(r"<\|\w+\|>|(<s>)? ?\[INST\]|(<bos>)?<start_of_turn>")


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
