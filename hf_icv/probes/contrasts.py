"""Turn statements or ready-made clusters into tokenized contrast pairs."""

import reprlib
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, TypeAlias

import torch
from torch import Tensor

from hf_icv.models.capture import capture
from hf_icv.models.chat import has_chat_template
from hf_icv.models.core import Tokenizer
from hf_icv.models.encoding import Encoded, check_fits, encode_finished_reply, plain_texts, shared_length
from hf_icv.models.layout import Layout
from hf_icv.models.likelihood import log_likelihoods
from hf_icv.models.prompts import Messages, is_messages, question_of
from hf_icv.models.runner import Runner
from hf_icv.models.tokenizing import as_text, tokenized_ahead
from hf_icv.probes.direct import encode_direct
from hf_icv.probes.templates import Template

Cluster: TypeAlias = Sequence[Sequence[str]]
Statement: TypeAlias = str | tuple[str, str] | Messages | Cluster
"""A text, a question and its answer as a pair or as a chat, or a cluster."""

Contrasts: TypeAlias = list[tuple[Encoded, ...]]
"""For each example, the negative and then the positive text under each template."""


def check_statements(statements: Iterable[Statement]) -> list[Statement]:
    """Texts or clusters. A question with its answer becomes one text."""
    if isinstance(statements, str):
        raise TypeError("statements must be a list, not one string. Put it in a list.")
    given: list[Any] = [_as_pair(each, index) if is_messages(each) else each for index, each in enumerate(statements)]
    if given and all(_is_pair(each) and 2 * shared_length(*each) > max(map(len, each)) for each in given):
        raise ValueError(
            "Each pair would be read as a (question, answer), but its two texts begin alike. If they are a negative "
            "and a positive text, put each pair in a list of its own. If not, join each into one text."
        )
    checked = [" ".join(map(str.strip, each)) if _is_pair(each) else each for each in given]
    for index, statement in enumerate(checked):
        where = f"statements[{index}]"
        if not _is_text(statement) and not _is_cluster(statement):
            raise ValueError(
                f"{where} is {reprlib.repr(statement)}. It must be a text that is not empty, a (question, answer) of "
                "two such texts, or a cluster: a list of (negative_text, positive_text) pairs."
            )
        if isinstance(statement, str) != isinstance(checked[0], str):
            raise ValueError(f"{where} is not of the same kind as the first. Give all texts or all clusters.")
        if not isinstance(statement, str) and len(statement) != len(checked[0]):
            raise ValueError(
                f"{where} has {len(statement)} pairs and the first has {len(checked[0])}. "
                "Clusters must be equally long."
            )
    return checked


def _as_pair(chat: Any, index: int) -> tuple[str, str]:
    if [turn["role"] for turn in chat] != ["user", "assistant"] or any(turn.get("tool_calls") for turn in chat):
        raise ValueError(
            f"statements[{index}] is a chat of more than a question and its answer, which a truth probe cannot read. "
            "A concept probe reads any chat: use fit_concept_probe, or --concept NAME on the command line."
        )
    return question_of(chat[:1]), question_of(chat)


def check_one_stack(layout: Layout) -> None:
    if layout.task.has_encoder:
        raise ValueError("A probe reads one stack of blocks, and this model is an encoder-decoder. Use another model.")


def encode_statements(
    tokenizer: Tokenizer,
    statements: Sequence[Statement],
    templates: Sequence[Template],
    chat: bool,
    layout: Layout,
    *,
    direct: bool = False,
) -> Contrasts:
    """Each statement under each template with both answers, or if `direct` with none, or each cluster as it is."""
    check_one_stack(layout)
    if chat and not has_chat_template(tokenizer):
        raise ValueError("chat=True needs a chat template, and this tokenizer has none. Use a chat model.")

    statements = [as_text(tokenizer, each) if isinstance(each, str) else each for each in statements]
    if direct:
        if not all(isinstance(statement, str) for statement in statements):
            raise ValueError("method='direct' reads statements, not clusters. Use method='vincs' for those.")
        return encode_direct(tokenizer, list(map(str, statements)), templates, chat, layout.context)

    def choices(statement: Any) -> list[tuple[str | None, tuple[str, str]]]:
        if isinstance(statement, str):
            return [(template.fill(statement), (template.negative, template.positive)) for template in templates]
        return [(None, (pair[0], pair[1])) for pair in statement]

    asked = list(map(choices, statements))
    plain = (plain_texts(tokenizer, answer, text) for each in asked for text, answers in each for answer in answers)
    with tokenized_ahead(tokenizer, () if chat else chain.from_iterable(plain), special=True):
        return [
            tuple(
                chain(
                    *(encode_choices(tokenizer, *pair, chat, layout.context, f"statements[{index}]") for pair in each)
                )
            )
            for index, each in enumerate(asked)
        ]


def encode_choices(
    tokenizer: Tokenizer, prompt: str | None, answers: Sequence[str], chat: bool, context: int | None, where: str
) -> tuple[Encoded, Encoded]:
    """The negative and the positive answer, each after the prompt."""
    as_reply = chat and prompt is not None
    negative, positive = (
        encode_finished_reply(tokenizer, answer.strip() if as_reply else answer, prompt, chat=chat)
        for answer in answers
    )
    if negative.ids == positive.ids:
        raise ValueError(
            f"The answers {answers[0]!r} and {answers[1]!r} tokenize alike for {where}, so the model cannot tell "
            "them apart. Choose answers that differ and that the tokenizer knows."
        )
    check_fits(max(len(negative.ids), len(positive.ids)), context, where)
    return negative, positive


def answer_log_odds(runner: Runner, contrasts: Sequence[Sequence[Encoded]]) -> Tensor:
    """The model's own log p(positive) − log p(negative) for each example, averaged over templates."""
    if not contrasts:
        return torch.zeros(0)
    totals = log_likelihoods(runner, [text for texts in contrasts for text in texts]).view(len(contrasts), -1, 2)
    if not totals.isfinite().all():
        for _ in capture(runner, contrasts, range(runner.layout.depth), "last"):
            pass  # which names the block, if one is to blame
        raise ValueError(
            f"The model's logits for the answers are not finite in {runner.dtype}. Try bfloat16 or float32."
        )
    return (totals[..., 1] - totals[..., 0]).mean(dim=1)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and all(map(_is_text, value))


def _is_cluster(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and all(map(_is_pair, value))
