"""The prompts, judges and base-model references that every condition of an evaluation shares."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_icv.adapter.config import SteeringConfig
from hf_icv.backbone.core import Model
from hf_icv.evaluation import scoring
from hf_icv.evaluation.judges import Judge, TopicCheck, answer_check
from hf_icv.evaluation.side_effects import Workload
from hf_icv.fit.calibration import MAX_PROMPTS, sample_continuations, spaced
from hf_icv.fit.examples import LEAD_IN, Demonstration, encode_after_lead_in, encode_examples, encode_prompts
from hf_icv.interventions.base import Intervention
from hf_icv.model.kinds import get_steered_model
from hf_icv.passes.generation import continue_prompts, decoding, own_text
from hf_icv.passes.runner import Runner
from hf_icv.runtime.hooks import SteeringHooks
from hf_icv.runtime.plan import Edit
from hf_icv.runtime.predictor import Divergence, Predictor
from hf_icv.store.report import Result
from hf_icv.tokens.encoding import Encoded, as_chat
from hf_icv.tokens.prompts import Prompt, question_of
from hf_icv.tokens.tokenizing import Tokenizer

Reword = Callable[[Prompt, bool], Prompt]
"""Rewrites a prompt, given whether it is for chat."""


@dataclass(frozen=True)
class Setup:
    """What is the same in every condition."""

    prompts: Sequence[Prompt]
    chat: bool
    max_new_tokens: int
    temperature: float
    seed: int
    judge: Judge | None
    topic: TopicCheck | None
    held_out: Sequence[Demonstration] = ()
    real_text: Sequence[Demonstration] = ()
    """Its targets have the attribute, and set the usual perplexity if that is above the base model's."""
    expected: Sequence[re.Pattern[str] | None] = ()
    """One for each prompt, or none at all if answers are not checked."""
    workload: Workload | None = None
    """To measure the side effects on."""


class Bench:
    """Measures conditions on the base model of `runner`. Building it measures that model itself."""

    def __init__(self, runner: Runner, tokenizer: Tokenizer, setup: Setup) -> None:
        runner = runner.for_many_passes()
        self.runner, self.tokenizer, self.setup = runner, tokenizer, setup
        self.predictor = Predictor(runner, SteeringHooks(runner.model, runner.layout))
        prompts = self.encode(None)
        unsteered = self.generate(runner.model, prompts)
        sampled = sample_continuations(runner, spaced(prompts, MAX_PROMPTS))
        self.divergence = Divergence(self.predictor, sampled)
        references = [unsteered]
        if setup.real_text:
            examples = encode_examples(tokenizer, list(setup.real_text), runner.layout, LEAD_IN)
            references.append([target.text for target in examples.targets])
        elif setup.chat:  # greedy replies have a perplexity near 1, which no reply in another style comes close to
            references.append(sampled)
        usual = max(scoring.median(scoring.perplexities(runner, texts)) for texts in references)
        questions = list(map(question_of, setup.prompts))
        plain = (own_text(tokenizer, text) for text in unsteered)
        answers = list(map(answer_check, setup.expected, questions, plain))
        self.scorer = scoring.Scorer(runner, tokenizer, prompts, questions, usual, setup.judge, setup.topic, answers)
        self._base_margins = self._margins(None, None) if setup.held_out else None
        result = self._finish(self.scorer.score("no steering", 0.0, unsteered), None, None, 0.0)
        self.unsteered = self._with_side_effects(result, runner.model)

    def steered(
        self,
        name: str,
        strength: float | None,
        config: SteeringConfig,
        tensors: Intervention,
        side_effects: bool = False,
    ) -> Result:
        """The result of an adapter at `strength`. `None` marks a baseline, which runs at 1."""
        multiplier = 1.0 if strength is None else strength
        model = get_steered_model(self.runner.model, config, tensors)
        outputs = self.generate(model, self.scorer.prompts, steering_strength=multiplier)
        edit = self.predictor.edit(config.settings, tensors, multiplier)
        result = self._finish(self.scorer.score(name, strength, outputs), edit, None, self.kl(edit))
        return self._with_side_effects(result, model, steering_strength=multiplier) if side_effects else result

    def prompted(self, name: str, reword: Reword) -> Result:
        """The result of the base model on reworded prompts."""
        prompts = self.encode(reword)
        kl = self.divergence(None, spaced(prompts, MAX_PROMPTS)).kl
        result = self._finish(
            self.scorer.score(name, None, self.generate(self.runner.model, prompts)), None, reword, kl
        )
        return self._with_side_effects(result, self.runner.model, reword)

    def kl(self, edit: Edit) -> float:
        """As calibration measures it, with no decay and no gate."""
        return self.divergence(edit.with_settings(decay=None)).kl

    def encode(self, reword: Reword | None) -> list[tuple[int, ...]]:
        setup = self.setup
        prompts = [prompt if reword is None else reword(prompt, setup.chat) for prompt in setup.prompts]
        return encode_prompts(
            self.tokenizer, prompts, self.runner.layout, chat=setup.chat, new_tokens=setup.max_new_tokens
        )

    def generate(self, model: Model, prompts: Sequence[tuple[int, ...]], **options: Any) -> list[Encoded]:
        setup = self.setup
        options |= {"seed": setup.seed, "batch_size": self.runner.batch_size, **decoding(setup.temperature)}
        return continue_prompts(model, prompts, max_new_tokens=setup.max_new_tokens, **options)

    def _with_side_effects(
        self, result: Result, model: Model, reword: Reword = lambda prompt, chat: prompt, **options: Any
    ) -> Result:
        if self.setup.workload is None:
            return result

        def generate(prompts: Sequence[tuple[int, ...]], tokens: int) -> list[Encoded]:
            size = self.runner.batch_size
            return continue_prompts(model, prompts, max_new_tokens=tokens, batch_size=size, **decoding(0), **options)

        effects = self.setup.workload.measure(generate, lambda prompt: reword(prompt, True))
        return result.having(side_effects=effects)

    def _finish(self, result: Result, edit: Edit | None, reword: Reword | None, kl: float) -> Result:
        found: dict[str, Any] = {"kl": kl}
        if self._base_margins is not None:
            margins = self._margins(edit, reword)
            found["preferred"] = scoring.share((margins > 0).tolist())
            found["gain"] = scoring.mean(margins - self._base_margins)
        return Result(**dict(result) | found)

    def _margins(self, edit: Edit | None, reword: Reword | None) -> Tensor:
        """log p(target) − log p(source) for each held-out pair, each per token.

        In totals, mere damage to every token would favour whichever text is shorter.
        """
        layout, texts = self.runner.layout, []
        for index, pair in enumerate(self.setup.held_out):
            prompt, chat = pair.prompt or LEAD_IN, pair.prompt is not None and self.setup.chat
            prompt = prompt if reword is None else reword(prompt, chat)
            prompt = as_chat(self.tokenizer, prompt) if chat else prompt
            if pair.prompt is None and reword is None:
                both = encode_after_lead_in(self.tokenizer, layout.task, [(None, text) for text in pair[1:]], LEAD_IN)
            else:
                both = layout.task.encode(self.tokenizer, [(prompt, text) for text in pair[1:]])
            for reply in both:
                layout.check_room(reply.closed.start, len(reply.closed.own), f"pairs[{index}]")
                texts.append(reply.closed)
        per_token = self.predictor.log_likelihoods(texts, edit) / torch.tensor([len(text.own) for text in texts])
        return per_token[1::2] - per_token[::2]
