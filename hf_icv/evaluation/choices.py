"""`evaluate_choices`: how an adapter moves the model's answers to questions that have two choices."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from hf_icv.evaluation import scoring
from hf_icv.evaluation.baselines import random_like
from hf_icv.evaluation.evaluate import check_strengths, prepare
from hf_icv.fit.calibration import sample_continuations, spaced
from hf_icv.fit.examples import LEAD_IN, Demonstration, Pairs, check_pairs, encode_examples
from hf_icv.maths.metrics import auroc
from hf_icv.model.generator import SteeredGenerator
from hf_icv.passes.runner import Runner
from hf_icv.progress import progress
from hf_icv.runtime.plan import Edit
from hf_icv.runtime.predictor import Divergence, Predictor
from hf_icv.store.choices import ChoiceReport, ChoiceResult
from hf_icv.text.choices import favoured, places_of, right_answers
from hf_icv.tokens.chat import has_chat_template, is_templated, showable
from hf_icv.tokens.encoding import Encoded, shared_length
from hf_icv.tokens.prompts import as_turns, extended, instructed
from hf_icv.tokens.tokenizing import Tokenizer

STRENGTHS = (-1.0, 0.0, 1.0)

_MATCHED_ON = 12  # questions, for the random vector's KL


def evaluate_choices(
    model: SteeredGenerator,
    tokenizer: Tokenizer,
    pairs: Pairs,
    *,
    strengths: Iterable[float] = STRENGTHS,
    instruction: str | None = None,
    opposite: str | None = None,
    adapter_name: str | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> ChoiceReport:
    """Measure how likely each question's target is at several strengths, beside system prompts and a random vector.

    Nothing is generated, and the adapter's gate is left open.

    Args:
        pairs: `(prompt, source, target)`, whose replies are the two choices. Or two whole texts that differ at the end.
        instruction, opposite: System prompts for the trait and against it. Each makes a baseline.
    """
    strengths, questions = check_strengths(strengths), check_pairs(pairs)
    adapter, tensors, tokenizer = prepare(model, tokenizer, adapter_name, chat_template_kwargs)
    runner = Runner(model.get_base_model(), batch_size=batch_size, blocks=adapter.config.blocks, repeated=True)
    predictor = Predictor(runner, model.steering_hooks)
    answers = right_answers([(pair.source, pair.target) for pair in questions]) or []

    def measure(name: str, strength: float | None, edit: Edit | None, system: str | None = None) -> ChoiceResult:
        asked = [pair if system is None else _under(system, pair, tokenizer) for pair in questions]
        examples = encode_examples(tokenizer, asked, runner.layout, LEAD_IN)
        # "I would" is never less likely than "I would not", unless the turn must end there.
        both = zip(examples.pairs(closed=False), examples.pairs(closed=True), strict=True)
        texts = [closed if _one_begins_the_other(*pair) else pair for pair, closed in both]
        totals = predictor.log_likelihoods([text for pair in texts for text in pair], edit)
        if not (margins := totals[1::2] - totals[::2]).isfinite().all():
            raise ValueError(f"The model's probabilities are not finite under {name}. Try a lower strength.")
        return _result(name, strength, margins, answers)

    conditions: list[tuple[Any, ...]] = [
        (f"strength {strength:g}", strength, predictor.edit(adapter.config.settings, tensors, strength))
        for strength in strengths
    ]
    systems = {"system prompt against": opposite, "system prompt for": instruction}
    conditions += [(name, None, None, system) for name, system in systems.items() if system is not None]
    some = encode_examples(tokenizer, list(spaced(questions, _MATCHED_ON)), runner.layout, LEAD_IN).targets
    contexts = [each.text.context or each.text.ids[:-1] for each in some]  # a templated text is its own context
    divergence = Divergence(predictor, sample_continuations(runner, contexts))
    if random := random_like(divergence, adapter.config, tensors, seed):
        for sign in (-1, 1):
            conditions.append((f"random vector at {sign}", None, predictor.edit(random[0].settings, random[1], sign)))
    results = [measure(*condition) for condition in progress(conditions, desc="Evaluating", unit="condition")]

    lowest, highest = (torch.tensor(results[strengths.index(end(strengths))].probabilities) for end in (min, max))
    return ChoiceReport(
        adapter=adapter.digest(),
        pairs=len(questions),
        results=tuple(results),
        wrong_way=float((highest < lowest).float().mean()) if len(set(strengths)) > 1 else None,
        leans_towards=favoured(answers, (highest - lowest).tolist()) if answers else None,
    )


def _one_begins_the_other(first: Encoded, second: Encoded) -> bool:
    return shared_length(first.ids, second.ids) == min(len(first.ids), len(second.ids))


def _under(system: str, pair: Demonstration, tokenizer: Tokenizer) -> Demonstration:
    """With a system prompt, which goes before one that the question has."""
    if not (isinstance(system, str) and system.strip()):
        raise ValueError(f"instruction and opposite must each be a sentence, not {system!r}.")
    if pair.prompt is None and is_templated(tokenizer, pair.target):
        raise ValueError("A system prompt cannot go into texts that carry a chat template. Give prompts apart.")
    if pair.prompt is None:
        return pair._replace(source=f"{system}\n\n{pair.source}", target=f"{system}\n\n{pair.target}")
    if not has_chat_template(tokenizer):
        return pair._replace(prompt=instructed(pair.prompt, system, chat=False))
    first, *rest = turns = as_turns(pair.prompt)
    if first["role"] == "system":
        return pair._replace(prompt=[extended(first, before=f"{system}\n\n"), *rest])
    return pair._replace(prompt=showable(tokenizer, [{"role": "system", "content": system}, *turns]))


def _result(name: str, strength: float | None, margins: Tensor, answers: list[str]) -> ChoiceResult:
    """From log P(target) − log P(source) for each question."""
    probabilities, places, ranking = margins.sigmoid(), places_of(answers), None
    if len(places) == 2:
        is_first = torch.tensor([answer == answers[0] for answer in answers])
        ranking = float(auroc(torch.where(is_first, margins, -margins), is_first))
    mean = scoring.mean(probabilities)
    return ChoiceResult(
        name=name,
        strength=strength,
        mean=mean.having(low=max(mean.low, 0.0), high=min(mean.high, 1.0)),
        by_answer={answer: float(probabilities[own].mean()) for answer, own in places.items()},
        auroc=ranking,
        probabilities=tuple(probabilities.tolist()),
    )
