"""Gradient steps on an adapter, with the model frozen, and the loss that teaches it to write some replies."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from hf_icv.backbone.batches import Batch
from hf_icv.backbone.core import Model
from hf_icv.backbone.devices import send
from hf_icv.backbone.modes import evaluating
from hf_icv.backbone.workers import Workers
from hf_icv.fit import trainees
from hf_icv.fit.loops import Looped, as_it_is, with_loops
from hf_icv.interventions.base import Intervention
from hf_icv.interventions.low_rank import LowRank
from hf_icv.passes.likelihood import Predictions
from hf_icv.passes.runner import Runner
from hf_icv.progress import progress
from hf_icv.runtime.plan import Edit
from hf_icv.runtime.predictor import Predictor, predicting
from hf_icv.runtime.settings import Settings
from hf_icv.tokens.encoding import Encoded

Gradient: TypeAlias = Callable[[Tensor, int], tuple[Tensor, ...]]
"""From the tensor that is trained and the number of the step, the loss and its gradient."""
_Run: TypeAlias = Callable[[Settings, trainees.Trainee, int], tuple[Intervention, list[float]]]
"""Trains for a number of steps, and gives the result and the loss at each."""

BETAS = (0.8, 0.95)  # short memories, for a few dozen steps

_OPENING_TOKENS = 2
_LOOP_TOKENS = 12


class Group(NamedTuple):
    """Texts of one kind, of which each step takes a few."""

    texts: Sequence[Encoded]
    per_step: int
    weight: float = 1.0
    """Of each text that is taken."""
    loops: bool = False
    """Whether loops are put into them."""
    sign: int = 1
    """Of the strength at which they should be written."""


class _Weighted(NamedTuple):
    looped: Looped
    weight: float
    """Its share of the step's loss."""
    sign: int


@dataclass(frozen=True)
class Imitation:
    """Makes the replies likely and repeats unlikely. This also sets the edit's size, so no calibration follows."""

    settings: Settings
    """How the edit will be applied, and so how it is trained."""
    seed: int
    steps: int = 26
    rate: float = 0.18
    low_rank_rate: float = 0.16
    repetition_weight: float = 1.5
    change_weight: float = 1.5
    """Of a token that the base model would not choose. Greedy decoding drops what only half the replies have."""
    opening_weight: float = 3.0
    """Of a reply's first tokens, which settle what kind of reply it is."""
    loop_weight: float = 3.0
    """Of the first tokens of a loop, which should have no probability."""
    vector_steps: int = 4
    """Those that make a low-rank edit's constant part into a vector that can stand alone."""
    negative_steps: int = 8
    """Those that fit strength −1 afterwards, if the first steps had no replies for it."""
    weakest: float = 1.0
    strongest: float = 1.0
    """The size of each step's strength is drawn between these two, as in RePS (Wu et al., 2025)."""

    def constants(self) -> dict[str, int | float]:
        """Those that the class itself sets, for the record of a fit."""
        return {name: value for name, value in vars(self).items() if name not in ("settings", "seed")}

    def train(
        self, runner: Runner, layers: list[int], groups: Sequence[Group], workers: Workers, start: Tensor | None = None
    ) -> tuple[Intervention, list[float]]:
        """What the rule needs, trained from nothing or from the directions `start`, and the loss at each step."""
        rule = self.settings.rule_class
        with self._practising(runner, layers, groups, workers) as (sample, run):
            if rule is not LowRank:
                return run(self.settings, trainees.vector(rule, layers, sample, self.seed, start), self.steps)
            edit, losses = run(self.settings, trainees.low_rank(layers, sample, self.seed), self.steps)
            adding = replace(self.settings, rule="add")
            constant = trainees.vector(adding.rule_class, layers, sample, self.seed, edit.tensors["directions"])
            vector, _ = run(adding, constant, min(self.vector_steps, self.steps))
            return LowRank.of(edit).around(vector.tensors["directions"]), losses

    def train_negative_end(
        self, runner: Runner, edit: LowRank, groups: Sequence[Group], workers: Workers
    ) -> Intervention:
        """The edit, with a negative end that is trained on these groups. Positive strengths stay as they are."""
        briefly = replace(self, steps=min(self.negative_steps, self.steps))
        with briefly._practising(runner, edit.layers, groups, workers) as (sample, run):
            return run(self.settings, trainees.negative_end(edit, sample), briefly.steps)[0]

    @contextmanager
    def _practising(
        self, runner: Runner, layers: list[int], groups: Sequence[Group], workers: Workers
    ) -> Iterator[tuple[Tensor, _Run]]:
        """A sample of the groups' activations, and a function that trains on them."""
        runner, drawn = runner.for_training(uneven=True), self._draw(groups)
        # Each process takes its share of each step's texts, and so needs the base model's view of those alone.
        steps = [workers.share(_weighted(groups, runner.layout.context)) for groups in drawn]
        texts = list(dict.fromkeys(each.looped for step in steps for each in step))
        generator = random.Random(self.seed)
        sizes = [generator.uniform(self.weakest, self.strongest) for _ in steps]
        with training(runner) as predictor:
            first = _with_enough_tokens([text for group in drawn[0] for text in group.texts])
            sample = trainees.sample_activations(runner, first, layers)
            base = predictor.predict_each([each.text for each in texts], None, "best") if texts else []
            aims = dict(zip(texts, map(self._aims, texts, base), strict=True))

            def run(settings: Settings, trainee: trainees.Trainee, count: int) -> tuple[Intervention, list[float]]:
                def edit(step: int, trained: Tensor, sign: int) -> Edit:
                    return predictor.edit(settings, trainee.build(trained), sign * sizes[step])

                def gradient(trained: Tensor, step: int) -> tuple[Tensor, ...]:
                    own = partial(self._loss_and_gradient, predictor, partial(edit, step), trained, steps[step], aims)
                    return workers.total(own)

                rate = self.low_rank_rate if settings.rule_class is LowRank else self.rate
                trained, losses = descend(runner, gradient, trainee.start, trainee.unit, steps=count, rate=rate)
                return trainee.build(trained), losses

            yield sample, run

    def _aims(self, looped: Looped, base: Predictions) -> tuple[Tensor, Tensor]:
        """For each of a text's tokens, how likely it should be, and its share of the text's loss."""
        own, best = base.log_probs.T
        depths = send(torch.tensor(looped.depths), own.device)
        in_reply = depths == 0
        weights = torch.where(own == best, 1.0, self.change_weight) * in_reply
        weights[:_OPENING_TOKENS] *= self.opening_weight
        shunned = self.loop_weight * (~in_reply & (depths <= _LOOP_TOKENS))
        return wanted_probabilities(own, best) * in_reply, (weights + shunned) / weights.sum()

    def _draw(self, groups: Sequence[Group]) -> list[Sequence[Group]]:
        """For each step, the groups with only the texts that it takes."""
        by_group = [
            [
                group._replace(texts=[group.texts[index] for index in draw])
                for draw in draws(len(group.texts), group.per_step, self.steps, self.seed)
            ]
            for group in groups
            if group.texts
        ]
        return list(zip(*by_group, strict=True))

    def _loss_and_gradient(
        self,
        predictor: Predictor,
        edit_of: Callable[[Tensor, int], Edit],
        trained: Tensor,
        weighted: Sequence[_Weighted],
        aims: Mapping[Looped, tuple[Tensor, Tensor]],
    ) -> tuple[Tensor, Tensor]:
        def loss_of(each: _Weighted, reply: Predictions) -> Tensor:
            repeats = self.repetition_weight * repetition(reply.log_probs, reply.targets)
            return each.weight * (imitation(reply.of_targets(), *aims[each.looped]) + repeats)

        def at(sign: int) -> tuple[Tensor, Tensor]:
            own = [each for each in weighted if each.sign == sign]
            texts = [each.looped.text for each in own]

            def of_batch(batch: Batch, trained: Tensor) -> Tensor:
                replies = predictor.predict(batch, texts, edit_of(trained, sign), "seen").split()
                return torch.stack(list(map(loss_of, (own[member] for member in batch.members), replies))).sum()

            return loss_and_gradient(predictor.runner, texts, trained, of_batch)

        total, gradient = trained.new_zeros(()), torch.zeros_like(trained)
        for loss, slope in map(at, sorted({each.sign for each in weighted})):
            total, gradient = total + loss, gradient + slope
        return total, gradient


def loss_and_gradient(
    runner: Runner, texts: Sequence[Encoded], trained: Tensor, loss_of: Callable[[Batch, Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Summed over batches of the `texts`, each of which has its own backward pass."""
    trained = trained.clone().requires_grad_()

    @torch.enable_grad()
    def of_batch(batch: Batch) -> tuple[Tensor, Tensor]:
        loss = loss_of(batch, trained)
        return loss.detach(), torch.autograd.grad(loss, trained)[0]

    total, gradient = trained.new_zeros(()), torch.zeros_like(trained)
    for _, (loss, slope) in runner.map(of_batch, texts):
        total, gradient = total + loss, gradient + slope
    return total, gradient


def _weighted(groups: Sequence[Group], context: int | None) -> list[_Weighted]:
    """A reply of one word counts as much as a longer one."""
    total = sum(group.weight * len(group.texts) for group in groups)
    return [
        _Weighted(with_loops(text, context) if group.loops else as_it_is(text), group.weight / total, group.sign)
        for group in groups
        for text in group.texts
    ]


def _with_enough_tokens(texts: Sequence[Encoded]) -> Sequence[Encoded]:
    """A few tokens have no spread to speak of, so then their prompts count too."""
    return texts if sum(len(text.own) for text in texts) >= 8 else [Encoded(text.ids, 1) for text in texts]


def repetition(log_probs: Tensor, tokens: Tensor) -> Tensor:
    """Unlikelihood (Welleck et al., 2019): −Σ log(1 − p) over the earlier tokens that do not come next."""
    same = tokens[:, None] == tokens
    first_use = ~same.tril(-1).any(dim=1)
    wrong_repeats = (~same).tril(-1) & first_use
    return -(torch.log1p(-log_probs[:, tokens].exp().clamp_max(0.999)) * wrong_repeats).sum(dim=1).mean()


def wanted_probabilities(own: Tensor, best: Tensor) -> Tensor:
    """[tokens] from the base model's log-probabilities of a reply's tokens and of its own first choices.

    A token that it would choose anyway should stay as likely as it is, and any other become certain. Asking for
    certainty everywhere would also entrench the model's habits, which another adapter may need to change.
    """
    return torch.where(own == best, own.exp(), 1.0)


def imitation(own: Tensor, wanted: Tensor, weights: Tensor) -> Tensor:
    """The binary cross-entropy of log-probabilities [tokens] against the `wanted` probabilities, as a weighted sum."""
    return -(weights * (wanted * own + (1 - wanted) * torch.log1p(-own.exp().clamp_max(1 - 1e-6)))).sum()


@contextmanager
def training(runner: Runner) -> Iterator[Predictor]:
    """A steered predictor through which gradients can flow, whatever mode the caller is in."""
    with predicting(runner) as predictor, torch.inference_mode(False), evaluating(runner.model):
        yield predictor


def descend(
    runner: Runner, gradient: Gradient, start: Tensor, unit: Tensor, *, steps: int, rate: float
) -> tuple[Tensor, list[float]]:
    """The tensor after some steps of Adam from `start`, and the loss at each step.

    The `rate` falls to zero over the second half. It and `start` are in `unit`s, which broadcast against it.
    """
    _require_gradients(runner.model)
    theta = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([theta], betas=BETAS)
    losses = []
    for step in progress(range(steps), desc="Training the adapter", unit="step"):
        loss, slope = gradient(theta.detach() * unit, step)
        slope = slope * unit
        # Losses saturate, so the gradient gives the direction and the schedule the length.
        theta.grad = slope / slope.norm().clamp_min(1e-30)
        optimizer.param_groups[0]["lr"] = rate * min(1, 2 * (1 - step / steps))
        optimizer.step()
        losses.append(loss)
    if not theta.isfinite().all():  # once, at the end, so that no step waits for the device
        raise ValueError(
            f"The gradient is not finite in {runner.dtype}. Load the model with dtype=torch.bfloat16 "
            "or torch.float32, or use method='mean'."
        )
    return theta.detach() * unit, torch.stack(losses).tolist()


def draws(count: int, size: int, steps: int, seed: int) -> list[list[int]]:
    """For each step, up to `size` indices below `count`, from shuffled passes over them."""
    generator, size = random.Random(seed), min(size, count)
    order: list[int] = []
    while len(order) < steps * size:
        order += generator.sample(range(count), count)
    return [order[step * size : (step + 1) * size] for step in range(steps)]


def _require_gradients(model: Model) -> None:
    """Call it after a forward pass, which is when weights get repacked."""
    states = (getattr(weight, "quant_state", None) for weight in model.parameters())
    if any(getattr(state, "packing_format_for_cpu", False) for state in states):
        raise ValueError(
            "On this CPU, bitsandbytes runs 4-bit layers with a kernel that passes no gradient, so training would "
            "go astray. Use method='mean', or load the model without quantization."
        )
