"""The objective that the targets be likelier than the sources."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

from hf_icv.fitting import losses
from hf_icv.fitting.closed_forms import MeanShift
from hf_icv.fitting.examples import Examples
from hf_icv.fitting.fit import Learner, Solution
from hf_icv.fitting.optimiser import descend, draws, spreads, training
from hf_icv.models.capture import Read
from hf_icv.models.encoding import Encoded
from hf_icv.models.likelihood import log_likelihoods
from hf_icv.steering.plan import Edit
from hf_icv.steering.predictor import Predictor
from hf_icv.steering.settings import Settings

_BETA = 0.1  # of the logistic loss, per nat
_MEAN_SHARE = 0.8  # of the refined vector's length, at which the two move the model about equally
_STEP_SIZE = 0.2  # in spreads of an activation's typical coordinate, summed over the layers


@dataclass(frozen=True)
class Schedule:
    steps: int
    pairs_per_step: int
    negate_every: int
    """Every so many steps train −v instead of +v."""


# Lone texts are only contrasted, since imitating them would teach their topic too. Replies are also
# imitated, since their prompts explain their topics away.
_TEXTS = Schedule(steps=24, pairs_per_step=8, negate_every=2)
_REPLIES = Schedule(steps=26, pairs_per_step=4, negate_every=9)


@dataclass(frozen=True)
class Preference:
    """From the mean shift, train +v to raise log p(target) − log p(source), and −v to lower it."""

    read: Read
    seed: int

    def solve(self, examples: Examples, learner: Learner) -> Solution:
        mean = MeanShift(self.read).solve(examples, learner).directions
        runner, layers, pairs = learner.runner.for_training(), learner.layers, examples.pairs(closed=True)
        schedule = _REPLIES if examples.replies else _TEXTS
        drawn = draws(len(pairs), schedule.pairs_per_step, schedule.steps, self.seed)
        used = sorted({index for draw in drawn for index in draw})
        totals = log_likelihoods(runner, [text for index in used for text in pairs[index]]).view(-1, 2)
        margins = dict(zip(used, (totals[:, 1] - totals[:, 0]).tolist(), strict=True))

        with training(runner) as predictor:
            # Each block's difference already holds those before it, so the blocks share the shift.
            unit = spreads(runner, [text for index in drawn[0] for text in pairs[index]], layers) / len(layers)
            loss = _Loss(predictor, pairs, margins, examples.replies)

            def gradient(directions: Tensor, step: int) -> tuple[Tensor, Tensor]:
                sign = -1.0 if (step + 1) % schedule.negate_every == 0 else 1.0
                return loss.with_gradient(directions, layers, drawn[step], sign)

            start = mean.to(unit) / len(layers) / unit
            refined = descend(runner, gradient, start, unit, steps=schedule.steps, rate=_STEP_SIZE)
        return refined if examples.replies else Solution(_blend(refined.directions, mean.to(unit)), refined.losses)


def _blend(refined: Tensor, mean: Tensor) -> Tensor:
    """A few lone texts let the steps learn their very words. The mean errs in other ways, so the two do better."""
    lengths: Tensor = refined.norm(dim=1, keepdim=True)
    return refined + _MEAN_SHARE * lengths * normalize(mean, dim=1)


@dataclass(frozen=True)
class _Loss:
    predictor: Predictor
    pairs: Sequence[tuple[Encoded, Encoded]]
    margins: dict[int, float]
    """The base model's log p(target) − log p(source)."""
    replies: bool

    def with_gradient(
        self, directions: Tensor, layers: list[int], draw: list[int], sign: float
    ) -> tuple[Tensor, Tensor]:
        """The loss of the pairs in `draw` under `sign` × `directions` [layers, hidden], and its gradient."""
        directions = directions.clone().requires_grad_()
        total, gradient = directions.new_zeros(()), torch.zeros_like(directions)
        for group in self._groups(draw):
            with torch.enable_grad():
                edit = Edit(
                    Settings(rule="add"), dict(zip(layers, directions, strict=True)), directions.new_full((1,), sign)
                )
                loss = self._loss(group, edit, sign)
                gradient += torch.autograd.grad(loss, directions)[0]
            total += loss.detach()
        return total, gradient

    def _groups(self, draw: list[int]) -> Iterator[list[tuple[int, int]]]:
        """Each pair with the next one, in groups small enough for one backward pass."""
        runner = self.predictor.runner
        longest = max(len(text.ids) for index in draw for text in self.pairs[index])
        size = max(1, min(runner.budget // (2 * longest), (runner.batch_size or 2 * len(draw)) // 2))
        neighbours = list(zip(draw, draw[1:] + draw[:1], strict=True))
        return (neighbours[first : first + size] for first in range(0, len(draw), size))

    def _loss(self, group: list[tuple[int, int]], edit: Edit, sign: float) -> Tensor:
        imitate = self.replies and sign > 0
        texts: list[Encoded] = []
        for index, other in group:
            texts += self.pairs[index]
            if imitate:
                texts.append(losses.misplaced(self.pairs[index][1], self.pairs[other][1]))
        predicted = iter(self.predictor.predict_each(texts, edit, "seen" if imitate else "target"))

        terms = []
        for index, _ in group:
            source, target = next(predicted), next(predicted)
            gain = target.of_targets().sum() - source.of_targets().sum() - self.margins[index]
            terms.append(-logsigmoid(_BETA * sign * gain))
            if imitate:
                terms.append(losses.reply_loss(target.log_probs, target.targets, next(predicted).of_targets()))
        return torch.stack(terms).sum()
