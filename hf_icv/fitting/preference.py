"""Refine a vector by gradient steps, so that it makes the targets likelier than the sources."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from huggingface_hub.utils.tqdm import tqdm
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, normalize

from hf_icv.fitting import losses
from hf_icv.models.batches import Batch
from hf_icv.models.encoding import Encoded
from hf_icv.models.hooks import evaluating
from hf_icv.models.likelihood import log_likelihoods
from hf_icv.models.runner import Runner
from hf_icv.steering.plan import Shift
from hf_icv.steering.runtime import Runtime
from hf_icv.steering.trial import Trial

_BETA = 0.1  # of the logistic loss, per nat
_MEAN_SHARE = 0.8  # of the refined vector's length, at which the two move the model about equally
_SPREAD_TOKENS = 32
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


def refine(
    runner: Runner,
    pairs: Sequence[tuple[Encoded, Encoded]],
    layers: list[int],
    start: Tensor,
    *,
    replies: bool,
    seed: int,
) -> Tensor:
    """Train directions [layers, hidden] from `start`. Only they get gradients, a few pairs at a time."""
    schedule = _REPLIES if replies else _TEXTS
    draws = _draws(len(pairs), schedule, seed)
    runner.repeated = True
    used = sorted({index for draw in draws for index in draw})
    totals = log_likelihoods(runner, [text for index in used for text in pairs[index]]).view(-1, 2)
    margins = dict(zip(used, (totals[:, 1] - totals[:, 0]).tolist(), strict=True))
    _require_gradients(runner.model)  # after a forward pass, which is when weights get repacked

    runtime = Runtime(runner.model, runner.layout)
    try:
        with torch.inference_mode(False), evaluating(runner.model):
            # Each block's difference already holds those before it, so the blocks share the shift.
            unit = _spreads(runner, [text for index in draws[0] for text in pairs[index]], layers) / len(layers)
            theta = (start.to(unit) / len(layers) / unit).requires_grad_()
            optimizer = torch.optim.Adam([theta], betas=(0.8, 0.95))
            objective = _Objective(Trial(runner, runtime, "add"), pairs, margins, replies)
            for step, draw in enumerate(tqdm(draws, desc="Refining the vector", unit="step", leave=False)):
                sign = -1.0 if (step + 1) % schedule.negate_every == 0 else 1.0
                gradient = objective.gradient(theta.detach() * unit, layers, draw, sign) * unit
                if not gradient.isfinite().all():
                    raise ValueError(
                        f"The gradient is not finite in {runner.dtype}. Load the model with dtype=torch.bfloat16 "
                        "or torch.float32, or use method='mean'."
                    )
                # The logistic loss saturates, so its gradient gives the direction and the schedule the length.
                theta.grad = gradient / gradient.norm().clamp_min(1e-30)
                optimizer.param_groups[0]["lr"] = _STEP_SIZE * min(1, 2 * (1 - step / len(draws)))
                optimizer.step()
            refined = theta.detach() * unit
            return refined if replies else _blend(refined, start.to(unit))
    finally:
        runtime.close()


def _require_gradients(model: nn.Module) -> None:
    states = (getattr(weight, "quant_state", None) for weight in model.parameters())
    if any(getattr(state, "packing_format_for_cpu", False) for state in states):
        raise ValueError(
            "On this CPU, bitsandbytes runs 4-bit layers with a kernel that passes no gradient, so refinement would "
            "go astray. Use method='mean', or load the model without quantization."
        )


def _blend(refined: Tensor, mean: Tensor) -> Tensor:
    """A few lone texts let the steps learn their very words. The mean errs in other ways, so the two do better."""
    lengths: Tensor = refined.norm(dim=1, keepdim=True)
    return refined + _MEAN_SHARE * lengths * normalize(mean, dim=1)


@dataclass(frozen=True)
class _Objective:
    trial: Trial
    pairs: Sequence[tuple[Encoded, Encoded]]
    margins: dict[int, float]
    """The base model's log p(target) − log p(source)."""
    replies: bool

    def gradient(self, directions: Tensor, layers: list[int], draw: list[int], sign: float) -> Tensor:
        directions = directions.clone().requires_grad_()
        total = torch.zeros_like(directions)
        for group in self._groups(draw):
            with torch.enable_grad():
                shift = Shift(dict(zip(layers, directions, strict=True)), directions.new_tensor([sign]))
                total += torch.autograd.grad(self._loss(group, shift, sign), directions)[0]
        return total

    def _groups(self, draw: list[int]) -> Iterator[list[tuple[int, int]]]:
        """Each pair with the next one, in groups small enough for one backward pass."""
        runner = self.trial.runner
        longest = max(len(text.ids) for index in draw for text in self.pairs[index])
        size = max(1, min(runner.budget // (2 * longest), (runner.batch_size or 2 * len(draw)) // 2))
        neighbours = list(zip(draw, draw[1:] + draw[:1], strict=True))
        return (neighbours[first : first + size] for first in range(0, len(draw), size))

    def _loss(self, group: list[tuple[int, int]], shift: Shift, sign: float) -> Tensor:
        imitate = self.replies and sign > 0
        texts: list[Encoded] = []
        for index, other in group:
            texts += self.pairs[index]
            if imitate:
                texts.append(losses.misplaced(self.pairs[index][1], self.pairs[other][1]))
        predicted = iter(self.trial.predict_each(texts, shift))

        terms = []
        for index, _ in group:
            source, target = next(predicted), next(predicted)
            gain = target.of_targets().sum() - source.of_targets().sum() - self.margins[index]
            terms.append(-logsigmoid(_BETA * sign * gain))
            if imitate:
                terms.append(losses.reply_loss(target.log_probs, target.targets, next(predicted).of_targets()))
        return torch.stack(terms).sum()


def _draws(count: int, schedule: Schedule, seed: int) -> list[list[int]]:
    """Each step's pairs, from shuffled passes over them."""
    generator, size = random.Random(seed), min(schedule.pairs_per_step, count)
    order: list[int] = []
    while len(order) < schedule.steps * size:
        order += generator.sample(range(count), count)
    return [order[step * size : (step + 1) * size] for step in range(schedule.steps)]


def _spreads(runner: Runner, texts: Sequence[Encoded], layers: list[int]) -> Tensor:
    """[layers, 1]: how much a typical coordinate varies across the texts' tokens, ignoring the few huge ones."""

    def own_tokens(batch: Batch) -> Tensor:
        spans = (slots[texts[member].start :] for member, slots in zip(batch.members, batch.slots, strict=True))
        chosen = [slot for span in spans for slot in span[-_SPREAD_TOKENS:]]
        return torch.stack(runner.read_blocks(batch, layers, lambda hidden: hidden[chosen].float().to(runner.device)))

    activations = torch.cat([part for _, part in runner.map(own_tokens, texts)], dim=1)
    return activations.std(dim=1).median(dim=1, keepdim=True).values.clamp_min(1e-12)
