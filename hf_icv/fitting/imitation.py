"""The objective that the steered model write the targets and the lessons."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from hf_icv.fitting import losses
from hf_icv.fitting.examples import Examples
from hf_icv.fitting.fit import Learner, Solution
from hf_icv.fitting.optimiser import descend, draws, spreads, training
from hf_icv.models.batches import Batch
from hf_icv.models.encoding import Encoded
from hf_icv.models.likelihood import Predictions
from hf_icv.steering.plan import Edit
from hf_icv.steering.predictor import Predictor
from hf_icv.steering.settings import Settings

Kinds: TypeAlias = Sequence[list[Encoded]]
"""The texts of one step: some lessons, and some targets."""


@dataclass(frozen=True)
class Imitation:
    """From nothing, make the replies likely and repeats unlikely. The length that the vector reaches is its dose."""

    settings: Settings
    """How the vector will be applied, and so how it is trained."""
    seed: int
    steps: int = 30
    lessons_per_step: int = 7
    targets_per_step: int = 2
    rate: float = 0.18
    repetition_weight: float = 1.5

    def constants(self) -> dict[str, int | float]:
        """Those that the class itself sets, for the record of a fit."""
        return {name: value for name, value in vars(self).items() if name not in ("settings", "seed")}

    def solve(self, examples: Examples, learner: Learner) -> Solution:
        runner, layers = learner.runner.for_training(uneven=True), learner.layers
        drawn = self._draw(examples)
        # Each process takes its share of each step's texts, and so needs the base model's view of those alone.
        workers = learner.workers
        steps = [workers.share(_weighted(kinds)) for kinds in drawn]
        texts = list(dict.fromkeys(text for step in steps for text, _ in step))
        with training(runner) as predictor:
            unit = spreads(runner, _with_enough_tokens(drawn[0][0]), layers) / len(layers)
            base = zip(texts, predictor.predict_each(texts, None, "best"), strict=True)
            wanted = {text: losses.wanted_probabilities(*predictions.log_probs.T) for text, predictions in base}

            def gradient(directions: Tensor, step: int) -> tuple[Tensor, ...]:
                return workers.total(
                    partial(self._loss_and_gradient, predictor, layers, directions, steps[step], wanted)
                )

            # Not quite nothing, since a rule may divide by the vector's length.
            noise = torch.randn(len(layers), runner.layout.width, generator=torch.Generator().manual_seed(self.seed))
            return descend(runner, gradient, 1e-3 * noise.to(unit), unit, steps=self.steps, rate=self.rate)

    def _draw(self, examples: Examples) -> list[Kinds]:
        """Each step's texts. With no lessons, the targets take their place."""
        targets = [target.closed for target in examples.targets]
        kinds = [kind for kind in (examples.lessons, targets) if kind]
        by_kind = [
            [[kind[index] for index in draw] for draw in draws(len(kind), size, self.steps, self.seed)]
            for kind, size in zip(kinds, (self.lessons_per_step, self.targets_per_step), strict=False)
        ]
        return list(zip(*by_kind, strict=True))

    def _loss_and_gradient(
        self,
        predictor: Predictor,
        layers: list[int],
        directions: Tensor,
        weighted: Sequence[tuple[Encoded, float]],
        wanted: Mapping[Encoded, Tensor],
    ) -> tuple[Tensor, Tensor]:
        texts, weights = [text for text, _ in weighted], [weight for _, weight in weighted]
        directions = directions.clone().requires_grad_()

        def loss_of(member: int, reply: Predictions) -> Tensor:
            repeats = self.repetition_weight * losses.repetition(reply.log_probs, reply.targets)
            return weights[member] * (losses.imitation(reply.of_targets(), wanted[texts[member]]) + repeats)

        @torch.enable_grad()
        def of_batch(batch: Batch) -> tuple[Tensor, Tensor]:
            edit = Edit(self.settings, dict(zip(layers, directions, strict=True)), directions.new_ones(1))
            replies = predictor.predict(batch, texts, edit, "seen").split()
            loss = torch.stack(list(map(loss_of, batch.members, replies))).sum()
            return loss.detach(), torch.autograd.grad(loss, directions)[0]

        total, gradient = directions.new_zeros(()), torch.zeros_like(directions)
        for _, (loss, slope) in predictor.runner.map(of_batch, texts):
            total, gradient = total + loss, gradient + slope
        return total, gradient


def _weighted(kinds: Kinds) -> list[tuple[Encoded, float]]:
    """Each kind counts by its number of texts, and within a kind each token counts the same."""
    count = sum(map(len, kinds))
    return [
        (text, len(kind) / count * len(text.own) / sum(len(other.own) for other in kind))
        for kind in kinds
        for text in kind
    ]


def _with_enough_tokens(texts: list[Encoded]) -> list[Encoded]:
    """A few tokens have no spread to speak of, so then their prompts count too."""
    return texts if sum(len(text.own) for text in texts) >= 8 else [Encoded(text.ids, 1) for text in texts]
