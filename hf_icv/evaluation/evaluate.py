"""`evaluate`: measure an adapter at several strengths, beside baselines."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Literal

from hf_icv.adapter.adapters import Adapter
from hf_icv.adapter.config import SteeringConfig
from hf_icv.evaluation.baselines import few_shot, random_like
from hf_icv.evaluation.bench import Bench, Setup
from hf_icv.evaluation.judges import TOPIC_MODEL, Expected, TopicCheck, check_expected, embedding_check, make_judge
from hf_icv.evaluation.side_effects import Workload, like
from hf_icv.fit.examples import Pairs, are_replies, check_pairs, check_prompts
from hf_icv.fit.prompts import neutral_prompts
from hf_icv.interventions.base import Intervention
from hf_icv.model.generator import SteeredGenerator
from hf_icv.passes.runner import Runner
from hf_icv.progress import progress
from hf_icv.store.report import Report, Result
from hf_icv.tokens.chat import has_chat_template, text_tokenizer
from hf_icv.tokens.prompts import Prompt, instructed, is_messages
from hf_icv.tokens.tokenizing import Tokenizer

STRENGTHS = (0.5, 1.0, 1.5)


def evaluate(
    model: SteeredGenerator,
    tokenizer: Tokenizer,
    prompts: Iterable[Prompt] | None = None,
    *,
    judge: str | Callable[[str], bool | float] | None = None,
    label: str | None = None,
    pairs: Pairs | None = None,
    demonstrations: Pairs | None = None,
    instruction: str | None = None,
    strengths: Iterable[float] = STRENGTHS,
    chat: bool | None = None,
    topic: str | TopicCheck | Literal[False] = TOPIC_MODEL,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    adapter_name: str | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    expected: Iterable[Expected] | None = None,
    side_effects: bool = True,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Report:
    """Measure an adapter at several strengths, and compare it with no steering, prompting and a random vector.

    Args:
        prompts: The prompts to generate from. By default, a small neutral set.
        judge, label: A text classifier's id or pipeline, and the label that you want from it. Or, with no label, a
            function from one text to a bool or a probability.
        pairs: Held-out pairs, on which to measure how much likelier the targets become. They need no judge.
        demonstrations: Pairs whose first five targets make the few-shot baseline.
        instruction: A request for the style, which makes the instruction baseline.
        chat: Whether string prompts are user messages. By default, they are if the adapter was fitted on replies.
        topic: Checks that a chat reply is on topic. It is a sentence-embedding model's id, a function of `(question,
            reply)`, or `False` for no check.
        max_new_tokens: By default 24, or 64 for chat.
        temperature: By default 1, or 0 for chat, because greedy decoding is the most likely to reveal loops.
        expected: For each prompt, a regular expression that a right reply matches, or `None`. A string ignores case.
            Where a chat prompt has none, the reply is compared with the unsteered one.
        side_effects: In chat, whether to measure long replies, JSON, code, formats and facts too. That takes most of
            the time.
    """
    adapter, tensors, tokenizer = prepare(model, tokenizer, adapter_name, chat_template_kwargs)
    config, strengths = adapter.config, check_strengths(strengths)
    if label is not None and judge is None:
        raise ValueError("label names one of a judge's labels, and there is no judge. Give the classifier too.")
    held_out, shots = ([] if given is None else check_pairs(given) for given in (pairs, demonstrations))
    listed = None if prompts is None else check_prompts(prompts)
    if chat is None:
        fitted_on_replies = config.recipe.chat if config.recipe else are_replies(held_out + shots)
        chat = (fitted_on_replies and has_chat_template(tokenizer)) or any(map(is_messages, listed or ()))
    elif chat and not has_chat_template(tokenizer):
        raise ValueError("chat=True needs a chat template, and this tokenizer has none.")

    if expected is not None and listed is None:
        raise ValueError("expected holds the answers to your own prompts. Give those too.")
    asked = listed or neutral_prompts(chat)
    if expected is None and chat:
        expected = [None] * len(asked)

    runner = Runner(model.get_base_model(), batch_size=batch_size, blocks=config.blocks)
    judging = None if judge is None else make_judge(judge, label)
    examples = [(pair.source, pair.target) for pair in held_out + shots]
    has_style = judging.decide if judging else like(examples) if examples else None
    setup = Setup(
        prompts=asked,
        chat=chat,
        max_new_tokens=max_new_tokens or (64 if chat else 24),
        temperature=float(not chat) if temperature is None else temperature,
        seed=seed,
        judge=judging,
        topic=None if not chat or topic is False else embedding_check(topic) if isinstance(topic, str) else topic,
        held_out=held_out,
        real_text=(held_out or shots) if chat else (),
        expected=() if expected is None else check_expected(expected, len(asked)),
        workload=Workload(tokenizer, runner.layout, has_style) if chat and side_effects else None,
    )
    bench = Bench(runner, tokenizer, setup)

    swept = sorted(set(strengths) - {0})
    usual = min(swept, key=lambda strength: abs(strength - 1), default=None)
    conditions: list[Callable[[], Result | None]] = [
        partial(bench.steered, f"strength {strength:g}", strength, config, tensors, strength == usual)
        for strength in swept
    ]
    if shots:
        conditions.append(partial(bench.prompted, "few-shot prompt", lambda text, chat: few_shot(text, shots, chat)))
    if instruction is not None:
        conditions.append(
            partial(bench.prompted, "instruction", lambda text, chat: instructed(text, instruction, chat))
        )
    conditions.append(partial(_random_baseline, bench, config, tensors, seed))
    results = [measure() for measure in progress(conditions, desc="Evaluating", unit="condition")]
    return Report(
        adapter=adapter.digest(),
        judge=None if setup.judge is None else setup.judge.description,
        prompts=len(setup.prompts),
        pairs=len(held_out),
        max_new_tokens=setup.max_new_tokens,
        temperature=setup.temperature,
        seed=seed,
        results=(bench.unsteered, *filter(None, results)),
    )


def check_strengths(given: float | Iterable[float]) -> list[float]:
    strengths = [given] if isinstance(given, int | float) else list(given)
    if not strengths or not all(map(math.isfinite, strengths)):
        raise ValueError(f"strengths must be finite numbers, such as (0.5, 1, 1.5), not {strengths!r}.")
    return list(map(float, strengths))


def prepare(
    model: SteeredGenerator, tokenizer: Tokenizer, adapter_name: str | None, template_kwargs: Mapping[str, Any] | None
) -> tuple[Adapter, Intervention, Tokenizer]:
    """The adapter to measure, its tensors on the CPU, and the tokenizer with its template's variables."""
    if not isinstance(model, SteeredGenerator):
        raise TypeError(
            f"Evaluating takes a SteeredModelForCausalLM, or another that generates, not a {type(model).__name__}."
        )
    adapter = model.steering.snapshot.pick(adapter_name)
    adapter.config.check_scale()
    adapter.config.check_variables(tokenizer)
    tokenizer = text_tokenizer(tokenizer, adapter.config.chat_template_kwargs, asked=template_kwargs)
    return adapter, adapter.intervention.map(lambda tensor: tensor.detach().cpu()), tokenizer


def _random_baseline(bench: Bench, config: SteeringConfig, tensors: Intervention, seed: int) -> Result | None:
    random = random_like(bench.divergence, config, tensors, seed)
    return None if random is None else bench.steered("random vector", None, *random)
