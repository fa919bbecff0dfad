"""The `"choices"` method: one vector is trained to give each question's target at +1, and its source at −1."""

import math
import random
from dataclasses import replace
from functools import partial
from typing import TypeAlias, cast

import torch
from torch import Tensor
from torch.nn.functional import kl_div, logsigmoid

from hf_icv.backbone.batches import Batch
from hf_icv.backbone.core import require_head
from hf_icv.backbone.devices import send
from hf_icv.fit import trainees
from hf_icv.fit.calibration import CONTINUATION_TOKENS, measure, spaced
from hf_icv.fit.choices import answers_of, at_the_choice, warn_of_leaning
from hf_icv.fit.examples import LEAD_IN, Demonstration, are_replies, encode_examples, encode_prompts
from hf_icv.fit.method import FitRequest, Fitted, Method, Recipe
from hf_icv.fit.prompts import neutral_prompts, pool
from hf_icv.fit.training import descend, draws, loss_and_gradient, training
from hf_icv.interventions.base import Intervention
from hf_icv.passes.generation import continue_greedily
from hf_icv.quality import warn_of_quality
from hf_icv.runtime.predictor import Predictor, predicting
from hf_icv.text.choices import places_of
from hf_icv.tokens.chat import has_chat_template
from hf_icv.tokens.encoding import Encoded, up_to_answer

_STEPS, _RATE = 48, 0.18
_PER_ANSWER = 2  # questions, for each sign in each step
_WEAKEST, _STRONGEST = 0.7, 1.4  # the effect turns back just past the strongest that is trained, so 1 is well inside
_FEWEST_QUESTIONS = 50
_ANSWERING = 0.2  # the weight of giving either answer at all, beside that of giving the right one
_KEEPING = 2.0  # the weight of writing other texts as the base model does. Without it, long replies loop.
_KEPT_TEXTS, _KEPT_TOKENS = 12, 96

_Pair: TypeAlias = tuple[Encoded, Encoded]


class Choices(Method):
    def __init__(self, request: FitRequest) -> None:
        super().__init__(request)
        require_head(self.runner.model, "method='choices'")
        if (answers := answers_of(request.given)) is None:
            raise ValueError(
                "method='choices' needs questions whose source and target are the same few short answers, such as Yes "
                "and No. Leave method out."
            )
        if request.read == "last" or request.settings.rule not in ("add", "norm"):
            raise ValueError("method='choices' trains a vector for rule='add' or 'norm', and takes no read='last'.")
        self.answers, self.layers = answers, self.layers_between(0.0, 1.0)
        self.settings = replace(request.settings, layers=self.layers, scale=1.0)

    def fit(self) -> Fitted:
        request, given = self.request, cast(list[Demonstration], self.request.given)
        chat = are_replies(given) and has_chat_template(request.tokenizer)
        asked = neutral_prompts(chat) if request.prompts is None else request.prompts
        prompts = encode_prompts(request.tokenizer, asked, self.layout, chat=chat, new_tokens=CONTINUATION_TOKENS)
        examples = encode_examples(request.tokenizer, given, self.layout, LEAD_IN)
        if len(given) < _FEWEST_QUESTIONS:
            warn_of_quality(
                f"Only {len(given)} questions were given, which the adapter may learn by heart. Give about a hundred, "
                "and check it on others with evaluate_choices."
            )
        intervention, losses = self._train(at_the_choice(examples), self._texts_to_keep(prompts, chat))
        with predicting(self.runner.for_many_passes()) as predictor:
            settings, kl = measure(predictor, prompts, self.settings, intervention, request.target_kl)
            warn_of_leaning(predictor, predictor.edit(settings, intervention), examples, self.answers)
        recipe = Recipe(
            method="choices",
            read=None,
            examples=len(given),
            chat=chat,
            seed=request.seed,
            losses=tuple(round(loss, 3) for loss in losses),
            constants={
                "steps": _STEPS,
                "rate": _RATE,
                "weakest": _WEAKEST,
                "strongest": _STRONGEST,
                "answering": _ANSWERING,
                "keeping": _KEEPING,
            },
        )
        return Fitted(settings, intervention, kl, recipe)

    def _texts_to_keep(self, prompts: list[tuple[int, ...]], chat: bool) -> list[Encoded]:
        """The base model's replies to long requests, or else its continuations of the `prompts`."""
        tokenizer, context = self.request.tokenizer, self.layout.context or math.inf
        long = pool(tokenizer, self.layout, "long", _KEPT_TOKENS) if chat else []
        chosen = spaced([up_to_answer(tokenizer, turns) for turns in long] or prompts, _KEPT_TEXTS)
        room = [int(min(_KEPT_TOKENS, context - len(prompt))) for prompt in chosen]
        return continue_greedily(self.runner, chosen, room, "Writing other texts", self.request.workers)

    def _train(self, pairs: list[_Pair], kept: list[Encoded]) -> tuple[Intervention, list[float]]:
        runner, seed = self.runner.for_training(uneven=True), self.request.seed
        # Each answer is wanted equally often at each sign, so a leaning towards one gains nothing.
        by_answer = [
            [[pairs[places[index]] for index in draw] for draw in draws(len(places), _PER_ANSWER, 2 * _STEPS, seed)]
            for places in places_of(self.answers).values()
        ]
        turns = [[pair for own in drawn for pair in own] for drawn in zip(*by_answer, strict=True)]
        generator = random.Random(seed)
        with training(runner) as predictor:
            sample = trainees.sample_activations(runner, [Encoded(text.ids, 1) for text, _ in turns[0]], self.layers)
            trainee = trainees.vector(self.settings.rule_class, self.layers, sample, seed, None)

            def gradient(directions: Tensor, step: int) -> tuple[Tensor, Tensor]:
                toward = partial(self._toward, predictor, trainee, directions)
                up = toward(turns[2 * step], generator.uniform(_WEAKEST, _STRONGEST))
                down = toward(turns[2 * step + 1], -generator.uniform(_WEAKEST, _STRONGEST))
                text, sign = kept[step % len(kept)], (-1) ** (step + step // len(kept))
                drift = self._drift(predictor, trainee, directions, text, sign)
                return (up[0] + down[0]) / 2 + drift[0], (up[1] + down[1]) / 2 + drift[1]

            trained, losses = descend(runner, gradient, trainee.start, trainee.unit, steps=_STEPS, rate=_RATE)
        return trainee.build(trained.cpu()), losses

    def _toward(
        self, predictor: Predictor, trainee: trainees.Trainee, directions: Tensor, pairs: list[_Pair], strength: float
    ) -> tuple[Tensor, Tensor]:
        """The pairs' mean loss at this strength, and its gradient."""
        texts = [target for _, target in pairs]

        def loss_of(batch: Batch, trained: Tensor) -> Tensor:
            edit = predictor.edit(replace(self.settings, decay=None), trainee.build(trained), strength)
            log_probs = predictor.predict(batch, texts, edit, "all").log_probs
            tokens = torch.tensor([[text.ids[-1] for text in pairs[member]] for member in batch.members])
            source, target = log_probs.gather(1, send(tokens, log_probs.device)).T
            margins = target - source if strength > 0 else source - target
            return -(logsigmoid(margins) + _ANSWERING * torch.logaddexp(source, target)).sum() / len(texts)

        return loss_and_gradient(predictor.runner, texts, directions, loss_of)

    def _drift(
        self, predictor: Predictor, trainee: trainees.Trainee, directions: Tensor, text: Encoded, sign: int
    ) -> tuple[Tensor, Tensor]:
        """The weighted KL from the base model for each token of the text, and its gradient."""

        def loss_of(batch: Batch, trained: Tensor) -> Tensor:
            edit = predictor.edit(replace(self.settings, decay=None), trainee.build(trained), sign)
            with torch.no_grad():
                base = predictor.predict(batch, [text], None, "all").log_probs
            steered = predictor.predict(batch, [text], edit, "all").log_probs
            finite = steered.clamp_min(-1e4)  # a model may rule a token out
            return _KEEPING * kl_div(finite, base.exp(), reduction="batchmean")

        return loss_and_gradient(predictor.runner, [text], directions, loss_of)
