"""`fit_concept_probe`: from labelled texts to a validated detector."""

import math
import reprlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from numbers import Real
from statistics import median_high
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hf_icv.backbone.core import Model, refuse_steered
from hf_icv.maths.metrics import fewest_for_rate, rarely_passed
from hf_icv.maths.pooling import discounted
from hf_icv.maths.vincs import check_labels
from hf_icv.passes.runner import Runner
from hf_icv.probes.concept.detection import Detection
from hf_icv.probes.concept.detector import check_texts, encode_texts, lead_token
from hf_icv.probes.concept.probe import ConceptProbe, StoredConcept
from hf_icv.probes.concept.readings import FOLDS, deal_folds, everyday_chats, in_every_form, said
from hf_icv.probes.concept.training import DISCOUNT, SPAN, fit_poolers, unseen_scores
from hf_icv.probes.concept.turns import template_tokens
from hf_icv.probes.readout import Readout, best_predicting, platt
from hf_icv.probes.validation import hold_out, validate
from hf_icv.quality import warn_of_quality
from hf_icv.text.copies import families
from hf_icv.tokens.chat import check_template_kwargs, text_tokenizer
from hf_icv.tokens.prompts import Prompt
from hf_icv.tokens.tokenizing import Tokenizer

_VALIDATION = 0.2
_LONGEST_NAME = 100
_FEW_FOUND = 0.5


def fit_concept_probe(
    model: Model,
    tokenizer: Tokenizer,
    texts: Iterable[Prompt],
    labels: Iterable[object],
    *,
    name: str,
    false_alarms: float = 0.05,
    layers: Iterable[int] | None = None,
    batch_size: int | None = None,
    blocks: str | None = None,
    seed: int = 0,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> ConceptProbe:
    """Fit a probe for a yes-or-no property at every candidate block, choose one block, and test it on held-out texts.

    Args:
        texts: Strings or chats. A chat model also reads each string as a user's turn, so the probe works on both.
        labels: 1 for each text that has the property, and 0 for each that does not.
        name: What the probe detects, such as `"medical"`, in up to 100 characters.
        false_alarms: The share of texts without the property that may reach the probe's `threshold`.
        layers: The blocks to choose among. By default, all of them.
        seed: Seeds the choice of the held-out texts.
    """
    name, given = check_name(name), check_texts(texts)
    known = check_labels(labels, len(given))
    if unknown := known.isnan().nonzero()[:, 0].tolist():
        raise ValueError(f"labels[{unknown[0]}] is missing. A concept probe needs 0 or 1 for every text.")
    check_false_alarms(false_alarms)
    refuse_steered(model)
    runner = Runner(model, batch_size=batch_size, blocks=blocks)
    tokenizer, candidates = text_tokenizer(tokenizer, asked=chat_template_kwargs), runner.layout.resolve(layers)
    encoded = encode_texts(tokenizer, given, runner.layout)
    if empty := [row for row, text in enumerate(encoded) if not text.places]:
        raise ValueError(f"texts[{empty[0]}] has nothing but a system prompt, which does not count. Remove it.")
    family = families(list(map(said, given)))
    held_out, checked = hold_out(encoded, known, _VALIDATION, seed, family, what="texts", fewest=4)

    if any(
        len({family[row] for row in (~held_out & (known == label)).nonzero()[:, 0].tolist()}) < 2 for label in (0, 1)
    ):
        raise ValueError("Too few examples: the texts of one class are all nearly the same. Give varied ones.")
    negatives = {encoded[row]: row for row in (known == 0).nonzero()[:, 0].tolist()}.values()  # copies count once
    _check_enough(negatives, false_alarms)
    context, lead = runner.layout.context, lead_token(tokenizer)
    readings = in_every_form(tokenizer, given, encoded, known, deal_folds(known, family, held_out), context)
    fitted = readings.folds < FOLDS
    poolers = fit_poolers(runner, readings, everyday_chats(tokenizer, context), lead, candidates)
    readouts, queries, log_odds = {}, {}, {}
    unseen = unseen_scores(runner, readings, lead, poolers)
    for at, layer in enumerate(poolers):
        slope, intercept = platt(torch.stack([spans[at].max() for spans in unseen])[fitted], readings.labels[fitted])
        peaks = torch.stack([discounted(slope * spans[at], DISCOUNT).max() for spans in unseen])
        weights, offsets, gap = (each.cpu() for each in poolers[layer])
        scorer, queries[layer] = weights[:, -1].T.contiguous()
        log_odds[layer], intercept = peaks + intercept, intercept + slope * float(offsets[-1])
        readouts[layer] = Readout(normalize(gap, dim=0), scorer, 0.0, float(gap.norm()), slope, intercept)
    chosen = best_predicting({layer: each[fitted] for layer, each in log_odds.items()}, readings.labels[fitted])
    typical = _typical(log_odds[chosen].sigmoid(), readings.rows)
    threshold = _threshold(typical, negatives, false_alarms)
    detection = Detection.of(typical, known, threshold)
    as_given = {layer: each[: len(given)][checked] for layer, each in log_odds.items()}
    stored = StoredConcept.of_model(
        runner,
        blocks,
        name=name,
        lead=lead,
        span=SPAN,
        discount=DISCOUNT,
        chat_template_kwargs=check_template_kwargs(chat_template_kwargs),
        validation_share=_VALIDATION,
        seed=seed,
        layer=chosen,
        validation=validate(as_given, known[checked], int((~held_out).sum())),
        template=template_tokens(tokenizer),
        threshold=threshold,
        false_alarms=float(false_alarms),
        found=detection.at_threshold.found,
        detection=detection,
    )
    _warn_if_few_are_found(stored, max(negatives, key=typical.tolist().__getitem__))
    return ConceptProbe(stored, readouts, queries)


def check_name(name: str) -> str:
    if not isinstance(name, str) or not 0 < len(name.strip()) <= _LONGEST_NAME:
        raise ValueError(
            f"name must say what the probe detects in up to {_LONGEST_NAME} characters, such as 'medical', "
            f"not {reprlib.repr(name)}."
        )
    return " ".join(name.split())


def check_false_alarms(rate: float) -> None:
    if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 < rate < 1:
        raise ValueError(f"false_alarms is a share between 0 and 1, such as 0.05, not {rate!r}.")


def _check_enough(negatives: Collection[int], rate: float) -> None:
    if len(negatives) < (needed := fewest_for_rate(rate)):
        raise ValueError(
            f"A threshold for false_alarms={rate:g} needs {needed} different texts without the concept, and there "
            f"are {len(negatives)}. Add some, or accept false_alarms={math.ceil(1000 / (len(negatives) + 1)) / 1000:g} "
            "(--false-alarms on the command line)."
        )


def _typical(scores: Tensor, rows: Tensor) -> Tensor:
    """For each text, the median over its forms. In one alone a word can mislead, as "capital" does after a bank."""
    forms = defaultdict(list)
    for row, value in zip(rows.tolist(), scores.tolist(), strict=True):
        forms[row].append(value)
    return torch.tensor([median_high(forms[row]) for row in range(len(forms))], dtype=torch.float64)


def _threshold(scores: Tensor, negatives: Iterable[int], rate: float) -> float:
    """The score of the next text above the limit. That finds as much here, and leaves most room for near misses."""
    limit = rarely_passed(scores[list(negatives)], rate)
    return min(scores[scores > limit].tolist(), default=(limit + 1) / 2)


def _warn_if_few_are_found(stored: StoredConcept, highest: int) -> None:
    if stored.validation.beats_chance and (stored.found or 0) < _FEW_FOUND:
        warn_of_quality(
            f"At false_alarms={stored.false_alarms:g}, the probe finds only {stored.found:.0%} of the texts with the "
            f"concept. Of those without, texts[{highest}] scores highest, so check its label. More texts help too."
        )
