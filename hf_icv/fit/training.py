"""Gradient steps on a vector alone, with the model frozen, and the loss that teaches it to write some replies."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from hf_icv.backbone.batches import Batch
from hf_icv.backbone.core import Model
from hf_icv.backbone.devices import send
from hf_icv.backbone.modes import evaluating
from hf_icv.backbone.workers import Workers
from hf_icv.passes.likelihood import Predictions
from hf_icv.passes.runner import Runner
from hf_icv.progress import progress
from hf_icv.runtime.predictor import Predictor, predicting
from hf_icv.runtime.settings import Settings
from hf_icv.tokens.encoding import Encoded

TextGroups: TypeAlias = Sequence[list[Encoded]]
"""The texts of one step: some practice replies, and some targets."""
Gradient: TypeAlias = Callable[[Tensor, int], tuple[Tensor, ...]]
"""From directions [layers, hidden] and the number of the step, the loss and its gradient."""

BETAS = (0.8, 0.95)  # short memories, for a few dozen steps

_SPREAD_TOKENS = 32


@dataclass(frozen=True)
class Imitation:
    """Makes the replies likely and repeats unlikely. This also sets the vector's size, so no calibration follows."""

    settings: Settings
    """How the vector will be applied, and so how it is trained."""
    seed: int
    steps: int = 30
    replies_per_step: int = 7
    targets_per_step: int = 2
    rate: float = 0.18
    repetition_weight: float = 1.5

    def constants(self) -> dict[str, int | float]:
        """Those that the class itself sets, for the record of a fit."""
        return {name: value for name, value in vars(self).items() if name not in ("settings", "seed")}

    def train(
        self,
        runner: Runner,
        layers: list[int],
        replies: list[Encoded],
        targets: list[Encoded],
        workers: Workers,
        start: Tensor | None = None,
    ) -> tuple[Tensor, list[float]]:
        """The directions [layers, hidden], trained from `start` or from nothing, and the loss at each step."""
        runner, drawn = runner.for_training(uneven=True), self._draw(replies, targets)
        # Each process takes its share of each step's texts, and so needs the base model's view of those alone.
        steps = [workers.share(_weighted(groups)) for groups in drawn]
        texts = list(dict.fromkeys(text for step in steps for text, _ in step))
        with training(runner) as predictor:
            unit = spreads(runner, _with_enough_tokens(drawn[0][0]), layers) / len(layers)
            base = zip(texts, predictor.predict_each(texts, None, "best"), strict=True)
            wanted = {text: wanted_probabilities(*predictions.log_probs.T) for text, predictions in base}

            def gradient(directions: Tensor, step: int) -> tuple[Tensor, ...]:
                return workers.total(
                    partial(self._loss_and_gradient, predictor, layers, directions, steps[step], wanted)
                )

            # Not quite nothing, since a rule may divide by the vector's length.
            noise = torch.randn(len(layers), runner.layout.width, generator=torch.Generator().manual_seed(self.seed))
            start = 1e-3 * noise.to(unit) if start is None else start.to(unit) / unit
            return descend(runner, gradient, start, unit, steps=self.steps, rate=self.rate)

    def _draw(self, replies: list[Encoded], targets: list[Encoded]) -> list[TextGroups]:
        """Each step's texts. With no practice replies, the targets take their place."""
        groups = [group for group in (replies, targets) if group]
        by_group = [
            [[group[index] for index in draw] for draw in draws(len(group), size, self.steps, self.seed)]
            for group, size in zip(groups, (self.replies_per_step, self.targets_per_step), strict=False)
        ]
        return list(zip(*by_group, strict=True))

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
            repeats = self.repetition_weight * repetition(reply.log_probs, reply.targets)
            return weights[member] * (imitation(reply.of_targets(), wanted[texts[member]]) + repeats)

        @torch.enable_grad()
        def of_batch(batch: Batch) -> tuple[Tensor, Tensor]:
            edit = predictor.edit(self.settings, self.settings.rule_class(layers, directions=directions))
            replies = predictor.predict(batch, texts, edit, "seen").split()
            loss = torch.stack(list(map(loss_of, batch.members, replies))).sum()
            return loss.detach(), torch.autograd.grad(loss, directions)[0]

        total, gradient = directions.new_zeros(()), torch.zeros_like(directions)
        for _, (loss, slope) in predictor.runner.map(of_batch, texts):
            total, gradient = total + loss, gradient + slope
        return total, gradient


def _weighted(groups: TextGroups) -> list[tuple[Encoded, float]]:
    """Each group counts by its number of texts, and within a group each token counts the same."""
    count = sum(map(len, groups))
    return [
        (text, len(group) / count * len(text.own) / sum(len(other.own) for other in group))
        for group in groups
        for text in group
    ]


def _with_enough_tokens(texts: list[Encoded]) -> list[Encoded]:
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


def imitation(own: Tensor, wanted: Tensor) -> Tensor:
    """The binary cross-entropy of log-probabilities [tokens] against the `wanted` probabilities, as a mean."""
    return -(wanted * own + (1 - wanted) * torch.log1p(-own.exp().clamp_max(1 - 1e-6))).mean()


@contextmanager
def training(runner: Runner) -> Iterator[Predictor]:
    """A steered predictor through which gradients can flow, whatever mode the caller is in."""
    with predicting(runner) as predictor, torch.inference_mode(False), evaluating(runner.model):
        yield predictor


def descend(
    runner: Runner, gradient: Gradient, start: Tensor, unit: Tensor, *, steps: int, rate: float
) -> tuple[Tensor, list[float]]:
    """The directions after some steps of Adam from `start`, and the loss at each step.

    The `rate` falls to zero over the second half. It and `start` are in `unit` [layers, 1].
    """
    _require_gradients(runner.model)
    theta = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([theta], betas=BETAS)
    losses = []
    for step in progress(range(steps), desc="Training the vector", unit="step"):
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


def spreads(runner: Runner, texts: Sequence[Encoded], layers: list[int]) -> Tensor:
    """[layers, 1]: how much a typical coordinate varies across the texts' tokens, ignoring the few huge ones."""

    def own_tokens(batch: Batch) -> Tensor:
        spans = (slots[texts[member].start :] for member, slots in zip(batch.members, batch.slots, strict=True))
        chosen = torch.tensor([slot for span in spans for slot in span[-_SPREAD_TOKENS:]], dtype=torch.long)
        return torch.stack(
            runner.read_blocks(
                batch, layers, lambda hidden: hidden[send(chosen, hidden.device)].float().to(runner.device)
            )
        )

    activations = torch.cat([part for _, part in runner.map(own_tokens, texts)], dim=1)
    return activations.std(dim=1).median(dim=1, keepdim=True).values.clamp_min(1e-12)


def _require_gradients(model: Model) -> None:
    """Call it after a forward pass, which is when weights get repacked."""
    states = (getattr(weight, "quant_state", None) for weight in model.parameters())
    if any(getattr(state, "packing_format_for_cpu", False) for state in states):
        raise ValueError(
            "On this CPU, bitsandbytes runs 4-bit layers with a kernel that passes no gradient, so training would "
            "go astray. Use method='mean', or load the model without quantization."
        )
