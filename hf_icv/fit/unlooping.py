"""Train a vector out of the loops that it causes at either end, and leave the rest of its effect as it is.

It learns from its own greedy text, as in sequence-level unlikelihood (Welleck et al., 2019). Loops that are put into
other texts teach a constant vector little.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hf_icv.backbone.batches import Batch
from hf_icv.backbone.devices import send
from hf_icv.fit.calibration import spaced
from hf_icv.fit.training import descend, draws, loss_and_gradient, training
from hf_icv.interventions.base import TINY, Intervention
from hf_icv.passes.runner import Runner
from hf_icv.runtime.plan import Edit
from hf_icv.runtime.predictor import Predictor
from hf_icv.runtime.settings import Settings
from hf_icv.text.repeats import loops, repeated
from hf_icv.tokens.encoding import Encoded

_PROMPTS, _TOKENS = 16, 64
_ROUNDS, _STEPS = 3, 6
_PER_STEP = 3  # of the texts that loop, and of the others
_RATE = 0.15  # of a typical coordinate of the vector


class _Written(NamedTuple):
    text: Encoded
    sign: int


def unloop(
    runner: Runner, prompts: Sequence[tuple[int, ...]], settings: Settings, fitted: Intervention, seed: int
) -> Intervention:
    """The first vector whose ends loop no more often than the base model, or else the one that comes nearest."""
    prompts, runner = spaced(prompts, _PROMPTS), runner.for_training()
    room = [min(_TOKENS, (runner.layout.context or len(prompt) + _TOKENS) - len(prompt)) for prompt in prompts]
    with training(runner) as predictor:
        write = partial(predictor.continue_greedily, prompts, room)
        if (allowed := _looping(write(None))) > len(prompts) / 2:
            return fitted  # such a model needs sampling anyway, and the steps would only cost fluency
        start = directions = send(fitted.tensors["directions"], runner.device)
        trainer = _Trainer(predictor, replace(settings, decay=None, tokens="all"), fitted.layers, start, seed)
        tried: list[tuple[int, Tensor]] = []
        while True:
            ends = {sign: write(trainer.edit(directions, sign)) for sign in (1, -1)}
            tried.append((worst := max(map(_looping, ends.values())), directions))
            if worst <= allowed or len(tried) > _ROUNDS:
                break
            directions = trainer.train(directions, [_Written(text, sign) for sign in ends for text in ends[sign]])
    _, best = min(tried, key=lambda each: each[0])
    return fitted if best is start else type(fitted)(fitted.layers, directions=best.cpu())


def _looping(texts: Sequence[Encoded]) -> int:
    return sum(loops(text.own) for text in texts)


@dataclass(frozen=True)
class _Trainer:
    predictor: Predictor
    settings: Settings
    layers: list[int]
    fitted: Tensor
    """The directions whose effect is to be kept."""
    seed: int

    def edit(self, directions: Tensor, sign: int) -> Edit:
        return self.predictor.edit(self.settings, self.settings.rule_class(self.layers, directions=directions), sign)

    def train(self, start: Tensor, written: Sequence[_Written]) -> Tensor:
        groups = [[each for each in written if loops(each.text.own) == looping] for looping in (True, False)]
        drawn = [draws(len(group), _PER_STEP, _STEPS, self.seed) for group in groups]

        def gradient(directions: Tensor, step: int) -> tuple[Tensor, Tensor]:
            taken = [group[index] for group, own in zip(groups, drawn, strict=True) for index in own[step]]
            total, slope = directions.new_zeros(()), torch.zeros_like(directions)
            for sign in sorted({each.sign for each in taken}):
                texts = [each.text for each in taken if each.sign == sign]
                own = loss_and_gradient(self.predictor.runner, texts, directions, partial(self._loss, texts, sign))
                total, slope = total + own[0], slope + own[1]
            return total, slope

        unit = self.fitted.square().mean(dim=1, keepdim=True).sqrt().clamp_min(TINY)
        return descend(self.predictor.runner, gradient, start / unit, unit, steps=_STEPS, rate=_RATE)[0]

    def _loss(self, texts: Sequence[Encoded], sign: int, batch: Batch, directions: Tensor) -> Tensor:
        """−log(1 − p) for a token that repeats, and for any other the cross-entropy with the fitted vector's."""
        with torch.no_grad():
            before = self.predictor.predict(batch, texts, self.edit(self.fitted, sign), "all").log_probs
        now = self.predictor.predict(batch, texts, self.edit(directions, sign), "all")
        drift = -(before.exp() * now.log_probs.clamp_min(-1e4)).sum(dim=-1)  # a model may rule a token out
        unlikelihood = -torch.log1p(-now.of_targets().exp().clamp_max(0.999))
        repeats = torch.tensor([each for member in batch.members for each in repeated(texts[member].own)])
        return torch.where(send(repeats, drift.device), unlikelihood, drift).sum()
