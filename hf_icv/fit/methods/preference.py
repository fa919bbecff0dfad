"""The `"preference"` method: the mean shift, refined by gradient steps on the vector alone.

For lone texts, +v is trained to raise log p(target) − log p(source), and −v to lower it. Imitating them would teach
their topic too. Replies are imitated: their prompts explain their topics away, and a contrast alone is too weak.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

from hf_icv.fit.examples import Examples, are_replies
from hf_icv.fit.methods.mean import Mean
from hf_icv.fit.trainees import sample_activations, spreads
from hf_icv.fit.training import Group, Imitation, descend, draws, training
from hf_icv.fit.unlooping import unloop
from hf_icv.interventions.base import Intervention
from hf_icv.interventions.shifts import Add
from hf_icv.passes.capture import Read
from hf_icv.passes.likelihood import log_likelihoods
from hf_icv.runtime.predictor import Predictor
from hf_icv.runtime.settings import Settings
from hf_icv.tokens.encoding import Encoded

_STEPS, _PAIRS_PER_STEP = 24, 8
_REPLIES_PER_STEP = 7
_BETA = 0.1  # of the logistic loss, per nat
_STEP_SIZE = 0.2  # in spreads of an activation's typical coordinate, summed over the layers
_MEAN_SHARE = 0.8  # of the refined vector's length, at which the two move the model about equally


class Preference(Mean):
    needs_pairs = predicts = True

    def directions(self, examples: Examples, layers: list[int], read: Read) -> Tensor:
        mean, request = super().directions(examples, layers, read), self.request
        start = mean / len(layers)  # each block's difference already holds those before it, so the blocks share it
        if are_replies(self.given):
            imitation = Imitation(Settings(rule="add"), request.seed, steps=30, change_weight=1.0, opening_weight=1.0)
            targets = [target.closed for target in examples.targets]
            trained, _ = imitation.train(
                self.runner, layers, [Group(targets, _REPLIES_PER_STEP)], request.workers, start
            )
            return trained.tensors["directions"]
        runner, pairs = self.runner.for_training(), examples.pairs(closed=True)
        drawn = draws(len(pairs), _PAIRS_PER_STEP, _STEPS, request.seed)
        used = sorted({index for draw in drawn for index in draw})
        totals = log_likelihoods(runner, [text for index in used for text in pairs[index]]).view(-1, 2)
        margins = dict(zip(used, (totals[:, 1] - totals[:, 0]).tolist(), strict=True))

        with training(runner) as predictor:
            sample = sample_activations(runner, [text for index in drawn[0] for text in pairs[index]], layers)
            unit = spreads(sample) / len(layers)

            def gradient(directions: Tensor, step: int) -> tuple[Tensor, Tensor]:
                batch = [(pairs[index], margins[index]) for index in drawn[step]]
                return _loss_and_gradient(predictor, layers, directions, batch, sign=(-1.0) ** step)

            refined, _ = descend(runner, gradient, start.to(unit) / unit, unit, steps=_STEPS, rate=_STEP_SIZE)
        # A few texts let the steps learn their very words. The mean errs in other ways, so the two do better together.
        lengths: Tensor = refined.norm(dim=1, keepdim=True)
        return refined + _MEAN_SHARE * lengths * normalize(mean.to(refined), dim=1)

    def refine(self, settings: Settings, fitted: Intervention, prompts: Sequence[tuple[int, ...]]) -> Intervention:
        return fitted if fitted.takes_away else unloop(self.runner, prompts, settings, fitted, self.request.seed)


def _loss_and_gradient(
    predictor: Predictor,
    layers: list[int],
    directions: Tensor,
    pairs: Sequence[tuple[tuple[Encoded, Encoded], float]],
    sign: float,
) -> tuple[Tensor, Tensor]:
    """Under `sign` × `directions` [layers, hidden]. Each pair comes with the base model's margin for it."""
    runner, longest = predictor.runner, max(len(text.ids) for pair, _ in pairs for text in pair)
    size = max(1, min(runner.budget // (2 * longest), (runner.batch_size or 2 * len(pairs)) // 2))  # for one backward
    directions = directions.clone().requires_grad_()
    total, gradient = directions.new_zeros(()), torch.zeros_like(directions)
    for first in range(0, len(pairs), size):
        group = pairs[first : first + size]
        with torch.enable_grad():
            edit = predictor.edit(Settings(rule="add"), Add(layers, directions=directions), sign)
            predicted = predictor.predict_each([text for pair, _ in group for text in pair], edit, "target")
            sums = [each.of_targets().sum() for each in predicted]
            gains = [sums[2 * place + 1] - sums[2 * place] - margin for place, (_, margin) in enumerate(group)]
            loss = -logsigmoid(_BETA * sign * torch.stack(gains)).sum()
            gradient += torch.autograd.grad(loss, directions)[0]
        total += loss.detach()
    return total, gradient
