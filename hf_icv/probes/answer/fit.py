"""`fit_answer_probe`: have the model answer questions, and learn which of its answers are right."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hf_icv.backbone.core import Model, refuse_steered, require_head
from hf_icv.maths.solvers import fit_ridge, spread_of
from hf_icv.passes.capture import by_layer
from hf_icv.passes.runner import Runner
from hf_icv.passes.teachers import ModelTeacher
from hf_icv.probes.answer.features import LIKELIHOODS, encode_answers, read_answers
from hf_icv.probes.answer.probe import AnswerProbe, StoredAnswer
from hf_icv.probes.base import check_one_stack
from hf_icv.probes.concept.detector import check_texts
from hf_icv.probes.concept.readings import said
from hf_icv.probes.readout import Figures, Readout, best_predicting, measure, platt
from hf_icv.probes.validation import hold_out, validate
from hf_icv.progress import progress
from hf_icv.text.answers import is_right
from hf_icv.text.copies import families
from hf_icv.tokens.chat import check_template_kwargs, has_chat_template, text_tokenizer
from hf_icv.tokens.prompts import Messages, Prompt, as_turns, question_of
from hf_icv.tokens.tokenizing import Tokenizer

_VALIDATION = 0.2
_FEWEST = 10  # right answers, and wrong ones
_PENALTY = 3.0  # for each standardised coordinate
_LIKELIHOOD_WEIGHT = 0.1  # of a log-probability, beside the whole activation
_AT_ONCE = 96


def fit_answer_probe(
    model: Model,
    tokenizer: Tokenizer,
    questions: Iterable[Prompt],
    answers: Iterable[str | Iterable[str]],
    *,
    max_new_tokens: int = 32,
    layers: Iterable[int] | None = None,
    batch_size: int | None = None,
    blocks: str | None = None,
    seed: int = 0,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> AnswerProbe:
    """Fit a probe that tells whether a chat model's own answer is right, and test it on held-out questions.

    Args:
        questions: Strings or chats. Give some hundreds, of which the model gets some right and some wrong.
        answers: For each question, the accepted text or a list of them. A reply is right if it contains one.
        max_new_tokens: How much of each reply is written, judged and read.
        layers: The blocks to choose among. By default, all of them.
        seed: Seeds the choice of the held-out questions.
    """
    asked = [as_turns(question) for question in check_texts(questions, "questions")]
    accepted = _check_answers(answers, len(asked))
    if isinstance(max_new_tokens, bool) or not isinstance(max_new_tokens, int) or max_new_tokens < 1:
        raise ValueError(f"max_new_tokens must be a positive integer, not {max_new_tokens!r}.")
    refuse_steered(model)
    require_head(model, "An answer probe")
    runner, tokenizer = (
        Runner(model, batch_size=batch_size, blocks=blocks),
        text_tokenizer(tokenizer, asked=chat_template_kwargs),
    )
    check_one_stack(runner.layout)
    candidates = runner.layout.resolve(layers)

    chats, labels = graded_replies(ModelTeacher(runner, tokenizer), asked, accepted, max_new_tokens)
    texts = encode_answers(tokenizer, chats, max_new_tokens, runner.layout.context)
    held_out, checked = hold_out(texts, labels, _VALIDATION, seed, what="questions")
    parts = (part[:, None] for part in read_answers(runner, texts, candidates))
    readouts, unseen, tested = {}, {}, {}
    with by_layer(parts, (len(texts), 1, len(candidates), runner.layout.width + LIKELIHOODS)) as stored:
        for layer, found in zip(progress(candidates, desc="Fitting layers", unit="layer"), stored, strict=True):
            trial, unseen[layer] = fit_readout((x := found[:, 0].double())[~held_out], labels[~held_out])
            tested[layer] = trial.log_odds(trial.project(x[checked]))
            readouts[layer], _ = fit_readout(x, labels)
    rival = _best_likelihood(x[:, -LIKELIHOODS:], labels, ~held_out, checked)
    record = StoredAnswer.of_model(
        runner,
        blocks,
        chat_template_kwargs=check_template_kwargs(chat_template_kwargs),
        validation_share=_VALIDATION,
        seed=seed,
        layer=best_predicting(unseen, labels[~held_out]),
        validation=validate(tested, labels[checked], int((~held_out).sum()), log_probability=rival),
        reply_tokens=max_new_tokens,
        accuracy=float(labels.mean()),
    )
    return AnswerProbe(record, readouts)


def _check_answers(answers: Iterable[Any], count: int) -> list[list[str]]:
    if isinstance(answers, str) or len(given := list(answers)) != count:
        raise ValueError(f"answers must have one entry for each of the {count} questions.")
    accepted = [
        list(each) if isinstance(each, Iterable) and not isinstance(each, str | Mapping) else [each] for each in given
    ]
    for index, own in enumerate(accepted):
        if not all(isinstance(text, str) for text in own) or not any(map(str.isalnum, "".join(own))):
            raise ValueError(
                f"answers[{index}] must be a word or more, or a list of such, not {reprlib.repr(given[index])}."
            )
    return accepted


def graded_replies(
    writer: ModelTeacher, asked: Sequence[Messages], accepted: Sequence[Sequence[str]], tokens: int
) -> tuple[list[Messages], Tensor]:
    """The chats with the model's greedy replies, and whether each is right. Copies and empty replies are left out."""
    if not has_chat_template(writer.tokenizer):
        raise ValueError("An answer probe needs a chat model, and this tokenizer has no chat template.")
    for index, chat in enumerate(asked):
        if chat[-1]["role"] == "assistant":
            raise ValueError(f"questions[{index}] ends in a reply. Remove that, since the model answers for itself.")
        if not writer.has_room(chat, tokens):
            raise ValueError(f"questions[{index}] leaves no room for {tokens} new tokens in the model's context.")
    # A copy would make a fit that leaves one question out look better than it is.
    firsts: dict[int, int] = {}
    for index, family in enumerate(families(list(map(said, asked))) if asked else ()):
        firsts.setdefault(family, index)
    asked, accepted = [asked[at] for at in firsts.values()], [accepted[at] for at in firsts.values()]
    replies: list[str] = []
    with progress(total=len(asked), desc="Answering the questions", unit="reply") as bar:
        for first in range(0, len(asked), _AT_ONCE):
            part = asked[first : first + _AT_ONCE]
            replies += [reply.text for reply in writer.write(part, [tokens] * len(part))]
            bar.update(len(part))
    rows = [row for row in zip(asked, replies, accepted, strict=True) if row[1]]
    right = [is_right(question_of(chat), reply, own) for chat, reply, own in rows]
    if min(sum(right), len(right) - sum(right)) < _FEWEST:
        sample = f" Its first reply was {replies[0]!r}, where {accepted[0][0]!r} is accepted." if replies else ""
        raise ValueError(
            f"The model got {sum(right)} of {len(asked)} different questions right, and a probe needs at least "
            f"{_FEWEST} right answers and {_FEWEST} wrong ones. Give more questions, some easy and some hard.{sample}"
        )
    chats: list[Messages] = [[*chat, {"role": "assistant", "content": reply}] for chat, reply, _ in rows]
    return chats, torch.tensor(right, dtype=torch.float64)


def fit_readout(x: Tensor, labels: Tensor) -> tuple[Readout, Tensor]:
    """Ridge regression, and each row's log-odds by a fit without it."""
    width, centre, spread = x.shape[1] - LIKELIHOODS, x.mean(dim=0), spread_of(x)
    spread[width:] /= _LIKELIHOOD_WEIGHT * width**0.5
    weights, unseen = fit_ridge((x - centre) / spread, labels - labels.mean(), _PENALTY * width)
    scorer, gap = (weights / spread).float(), x[labels == 1, :width].mean(dim=0) - x[labels == 0, :width].mean(dim=0)
    offset = float(scorer.double() @ centre)
    readout = Readout(normalize(gap, dim=0).float(), scorer, offset, float(gap.norm()), *platt(unseen, labels))
    return readout, readout.log_odds(unseen)


def _best_likelihood(likelihoods: Tensor, labels: Tensor, fitted: Tensor, checked: Tensor) -> Figures:
    """Of whichever does better on the held-out questions, which favours the probe's rival."""

    def figures(scores: Tensor) -> Figures:
        slope, intercept = platt(scores[fitted], labels[fitted])
        return measure(slope * scores[checked] + intercept, labels[checked])

    return max(map(figures, likelihoods.T), key=lambda each: each.auroc)
