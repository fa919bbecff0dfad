"""Check users' statements, and put them to the model as questions with a negative and a positive answer."""

import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from hf_icv.backbone.layout import Layout
from hf_icv.backbone.workers import ALONE, Workers
from hf_icv.passes.capture import capture
from hf_icv.passes.likelihood import log_likelihoods
from hf_icv.passes.runner import Runner
from hf_icv.probes.truth.templates import Template
from hf_icv.tokens.encoding import Encoded, as_chat, check_fits, encode_replies, shared_length
from hf_icv.tokens.prompts import Messages, Prompt, is_messages, question_of
from hf_icv.tokens.tokenizing import Tokenizer, as_text

Cluster: TypeAlias = Sequence[Sequence[str]]
Statement: TypeAlias = str | tuple[str, str] | Messages | Cluster
"""A text, a question and its answer as a pair or as a chat, or a cluster."""

Texts: TypeAlias = list[tuple[Encoded, ...]]
"""For each example, the texts that are read at their last tokens."""
Question: TypeAlias = tuple[Prompt | None, str, str]
"""A prompt, if there is one, with its negative and its positive answer."""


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


def encode_contrasts(
    tokenizer: Tokenizer, statements: Sequence[Statement], templates: Sequence[Template], chat: bool, layout: Layout
) -> Texts:
    """Each statement under each template with the negative and then the positive answer, or each cluster as it is."""

    def ask(text: str, template: Template) -> Question:
        prompt = template.fill(as_text(tokenizer, text))
        if chat:
            return as_chat(tokenizer, prompt), template.negative.strip(), template.positive.strip()
        return prompt, template.negative, template.positive

    def questions(statement: Any) -> list[Question]:
        if isinstance(statement, str):
            return [ask(statement, template) for template in templates]
        return [(None, negative, positive) for negative, positive in statement]

    return encode_questions(tokenizer, list(map(questions, statements)), layout.context)


def encode_questions(
    tokenizer: Tokenizer, examples: Sequence[Sequence[Question]], context: int | None, what: str = "statements"
) -> Texts:
    """For each example, both answers to each of its questions. `what` names the examples in an error."""
    exchanges = [(prompt, answer) for questions in examples for prompt, *answers in questions for answer in answers]
    texts = (reply.text for reply in encode_replies(tokenizer, exchanges, finished=True))

    def pair(index: int, question: Question) -> tuple[Encoded, Encoded]:
        negative, positive = next(texts), next(texts)
        if negative.ids == positive.ids:
            raise ValueError(
                f"The answers {question[1]!r} and {question[2]!r} tokenize alike for {what}[{index}], so the model "
                "cannot tell them apart. Choose answers that differ and that the tokenizer knows."
            )
        check_fits(max(len(negative.ids), len(positive.ids)), context, f"{what}[{index}]")
        return negative, positive

    return [tuple(text for each in questions for text in pair(index, each)) for index, questions in enumerate(examples)]


def answer_log_odds(runner: Runner, contrasts: Sequence[Sequence[Encoded]], workers: Workers = ALONE) -> Tensor:
    """The model's own log p(positive) − log p(negative) for each example, averaged over templates."""
    if workers.count > 1:
        return torch.cat(workers.gather(lambda: answer_log_odds(runner, workers.share(contrasts))))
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
