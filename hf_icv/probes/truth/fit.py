"""`fit_probe`: choose between the two ways to fit a truth probe, and make the probe from the result."""

import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor

from hf_icv.backbone.core import Model, refuse_steered
from hf_icv.backbone.workers import Workers
from hf_icv.maths.vincs import check_groups, check_labels
from hf_icv.passes.runner import Runner
from hf_icv.passes.teachers import TeacherLike, make_teacher
from hf_icv.probes.truth.config import ProbeConfig, settle_method
from hf_icv.probes.truth.contrast import Contrast
from hf_icv.probes.truth.labelled import fit_on_statements, prepare
from hf_icv.probes.truth.layers import Fitted
from hf_icv.probes.truth.negation.fit import FEWEST_PAIRS, fit_on_negations
from hf_icv.probes.truth.negation.pairs import Pairs
from hf_icv.probes.truth.negation.teaching import PoorTeacher, Wordings, check_negations, write_wordings
from hf_icv.probes.truth.probe import Probe, StoredTruth
from hf_icv.probes.truth.statements import Statement, check_statements
from hf_icv.quality import warn_of_quality
from hf_icv.registry import TRUTH_METHODS
from hf_icv.tokens.chat import has_chat_template, text_tokenizer
from hf_icv.tokens.tokenizing import Tokenizer

_MANY_LABELS = 100  # With so many, "direct" does better, and needs no teacher.


def fit_probe(
    model: Model,
    tokenizer: Tokenizer,
    statements: Iterable[Statement],
    labels: Iterable[object] | None = None,
    *,
    negations: Iterable[str | None] | None = None,
    groups: Iterable[Hashable] | None = None,
    teacher: TeacherLike | None = None,
    negations_file: str | os.PathLike[str] | None = None,
    config: ProbeConfig | None = None,
    batch_size: int | None = None,
    blocks: str | None = None,
    distributed: bool = True,
) -> Probe:
    """Fit a truth probe at every candidate block, choose one block, and test it on held-out statements.

    With few labels or none, it contrasts each statement with its negation. If no direction then stands out, it
    raises a `ValueError` that asks for labels.

    Args:
        statements: Texts or `(question, answer)` pairs. Or clusters, which are equally long lists of `(negative,
            positive)` texts.
        labels: 1 (true), 0 (false) or `None` for each statement. Without any, the validation measures only agreement
            with the model's own answers.
        negations: The negation of each statement. The teacher writes those that are `None`.
        groups: The name of each statement's subject, for a fit on negations. By default, the groups are found.
        teacher: Writes negations and paraphrases: a `(model, tokenizer)`, or a function from a list of chats to their
            replies. By default it is the model itself, which writes nothing if all the `negations` are given.
        negations_file: A JSON Lines file that keeps what the teacher writes. A later fit reads it, with your edits.
    """
    config = ProbeConfig() if config is None else config
    if not isinstance(config, ProbeConfig):
        raise TypeError(f"config must be a ProbeConfig, not {type(config).__name__}.")
    refuse_steered(model)
    runner, workers = Runner(model, batch_size=batch_size, blocks=blocks), Workers.of_job(distributed)
    given: Any = statements if isinstance(statements, str) else list(statements)
    examples: list[Any] = check_statements(given)
    known, subjects = check_labels(labels, len(examples)), check_groups(groups, len(examples))
    tokenizer = text_tokenizer(tokenizer, asked=config.chat_template_kwargs)
    can_teach = runner.generates and has_chat_template(tokenizer)

    def from_statements(some: Sequence[Statement], their_labels: Tensor) -> Fitted:
        return fit_on_statements(prepare(runner, tokenizer, some, their_labels, config, workers))

    def from_negations() -> Fitted:
        rows, name = check_negations(examples, negations), None
        weights = settle_method(config, labelled=not known.isnan().all(), negations=True).weights
        in_pairs = _contrasts(config) and not _suits_direct(config, known)
        if teacher is not None or negations_file is not None or not all(each.negation for each in rows):
            writer = None
            if teacher is not None or can_teach:
                writer = make_teacher(teacher or (model, tokenizer), batch_size, config.chat_template_kwargs, workers)
            # Only the invariance term has a use for paraphrases.
            rewords = in_pairs and bool(weights and weights.invariance) and (teacher is not None or negations is None)
            rows = write_wordings(rows, writer, negations_file, workers, paraphrases=rewords)
            name = None if writer is None else writer.name
        if in_pairs:
            return fit_on_negations(runner, tokenizer, Pairs.of(rows, known, subjects, name), config, workers)
        return from_statements(*_with_negations(rows, known))

    asked = config.contrast == "negations" or any(each is not None for each in (negations, teacher, negations_file))
    if asked and config.contrast == "answers":
        raise ValueError("contrast='answers' has no use for negations or a teacher. Leave out one or the other.")
    if not asked and not (can_teach and all(isinstance(each, str) for each in given) and _lacks_labels(config, known)):
        return _probe(runner, blocks, from_statements(examples, known))
    try:
        return _probe(runner, blocks, from_negations())
    except PoorTeacher as error:
        if asked or known.isnan().all():
            again = " A teacher writes only the lines that the negations file lacks." * (negations_file is not None)
            raise PoorTeacher(f"{error} Give the negations, a larger model as the teacher, or labels.{again}") from None
        warn_of_quality(f"{error} So the probe learns from the labelled statements alone.")
    return _probe(runner, blocks, from_statements(examples, known))


def _lacks_labels(config: ProbeConfig, labels: Tensor) -> bool:
    """Whether it is worth having negations written, where the user has not asked for them."""
    count = int((~labels.isnan()).sum())
    if config.asks_for_answers:
        return False
    if count:
        return config.method == "auto" and count < _MANY_LABELS and len(labels) - count >= max(count, FEWEST_PAIRS)
    return _contrasts(config)


def _suits_direct(config: ProbeConfig, labels: Tensor) -> bool:
    is_plain = config.contrast == "auto" and settle_method(config, labelled=True).method == "direct"
    count = int((~labels.isnan()).sum())
    return is_plain and (count >= _MANY_LABELS or (count > 0 and len(labels) < FEWEST_PAIRS))


def _contrasts(config: ProbeConfig) -> bool:
    return config.method == "auto" or issubclass(TRUTH_METHODS.find(config.method, "method"), Contrast)


def _with_negations(rows: Sequence[Wordings], labels: Tensor) -> tuple[list[str], Tensor]:
    """To a method that contrasts nothing, a negation is one more statement, with the opposite label."""
    negated = {at: each.negation for at, each in enumerate(rows) if each.negation}
    return [*(each.statement for each in rows), *negated.values()], torch.cat([labels, 1 - labels[list(negated)]])


def _probe(runner: Runner, blocks: str | None, fitted: Fitted) -> Probe:
    config, weights = fitted.config, fitted.config.weights
    stored = StoredTruth.of_model(
        runner,
        blocks,
        method=config.method,
        erase=config.erase,
        whiten=bool(config.whiten),
        templates=tuple(map(astuple, fitted.reader.templates)),
        chat=fitted.reader.chat,
        chat_template_kwargs=config.chat_template_kwargs,
        validation_share=config.validation,
        seed=config.seed,
        layer=fitted.layer,
        validation=fitted.validation,
        familiarity_limit=fitted.familiarity.limit,
        term_weights=weights if fitted.supervised or weights is None else weights._replace(supervision=0.0),
        negations=fitted.negations,
    )
    return Probe(stored, fitted.readouts, fitted.familiarity)
