"""`Examples`: checked demonstrations, tokenized for one model."""

import re
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hf_icv.fitting.demonstrations import Demonstrations, Unpaired, are_replies, check_prompts
from hf_icv.models.capture import Read
from hf_icv.models.chat import has_chat_template, is_templated
from hf_icv.models.core import Tokenizer
from hf_icv.models.encoding import Encoded, Reply, answer_opening, plain_texts
from hf_icv.models.layout import Layout
from hf_icv.models.prompts import Prompt
from hf_icv.models.tasks import Task
from hf_icv.models.tokenizing import tokenized_ahead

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
    replies: bool
    """Whether most of them answer a prompt."""
    lessons: Sequence[Encoded] = ()
    """Further replies to imitate, which a teacher wrote."""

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
    if isinstance(given, Unpaired):
        plain = [(text, lead_in) for text in (*given.sources, *given.targets)]
    else:
        # A chat's text is known only once its template is rendered.
        bare = given if not has_chat_template(tokenizer) else [pair for pair in given if pair.prompt is None]
        plain = [(text, str(pair.prompt) if pair.prompt else lead_in) for pair in bare for text in pair[1:]]
    with tokenized_ahead(tokenizer, (part for each in plain for part in plain_texts(tokenizer, *each)), special=True):
        return _encode_examples(tokenizer, given, layout, lead_in, closed)


def _encode_examples(
    tokenizer: Tokenizer, given: Demonstrations, layout: Layout, lead_in: str | None, closed: bool
) -> Examples:
    def encode(text: str, prompt: Prompt | None, what: str) -> Reply:
        reply = encode_text(tokenizer, layout.task, text, prompt, lead_in)
        whole = reply.closed if closed else reply.text
        layout.check_room(whole.start, len(whole.own + whole.tail), what)
        return reply

    if isinstance(given, Unpaired):
        sources = [encode(text, None, f"sources[{index}]") for index, text in enumerate(given.sources)]
        targets = [encode(text, None, f"targets[{index}]") for index, text in enumerate(given.targets)]
        if sorted(sources) == sorted(targets):
            raise ValueError(
                "sources and targets hold the same texts, so there is no difference to steer by. "
                "Give targets in the manner that you want, and sources without it."
            )
        return Examples(sources, targets, paired=False, replies=False)

    sources = [encode(pair.source, pair.prompt, f"The source of pairs[{index}]") for index, pair in enumerate(given)]
    targets = [encode(pair.target, pair.prompt, f"The target of pairs[{index}]") for index, pair in enumerate(given)]
    if all(source.text.own == target.text.own for source, target in zip(sources, targets, strict=True)):
        raise ValueError(
            "Every source gives the same tokens as its target, so the model sees no difference. "
            "A thought does not count. "
            "Check that the tokenizer belongs to the model, and keeps what differs, such as case."
        )
    return Examples(sources, targets, paired=True, replies=are_replies(given))


def encode_text(tokenizer: Tokenizer, task: Task, text: str, prompt: Prompt | None, lead_in: str | None) -> Reply:
    """A text that already carries the chat template is the model's whole input, and gets no lead-in."""
    if prompt is not None:
        return task.encode(tokenizer, text, prompt, chat=True)
    if task.has_encoder or not is_templated(tokenizer, text):
        if _SOME_TEMPLATE.match(text):
            raise ValueError(
                f"The text {reprlib.repr(text)} carries the chat template of another model, whose markers this one "
                "would read as words. Remove them, or give the texts as (prompt, source, target)."
            )
        return task.encode(tokenizer, text, lead_in, chat=False)
    # In a file with one text a line, such as llama.cpp's, line breaks are spelled out.
    reply = task.encode(
        tokenizer, text.lstrip() if "\n" in text else text.lstrip().replace("\\n", "\n"), None, chat=False
    )
    return reply._replace(text=reply.text._replace(start=max(reply.text.start, int(len(reply.text.ids) > 1))))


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
