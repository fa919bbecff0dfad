"""Train a vector from nothing, so that the steered model writes some replies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from hf_icv.backbone.batches import Batch
from hf_icv.backbone.workers import Workers
from hf_icv.fit.optimiser import descend, draws, spreads, training
from hf_icv.passes.likelihood import Predictions
from hf_icv.passes.runner import Runner
from hf_icv.runtime.predictor import Predictor
from hf_icv.runtime.settings import Settings
from hf_icv.tokens.encoding import Encoded

Kinds: TypeAlias = Sequence[list[Encoded]]
"""The texts of one step: some practice replies, and some targets."""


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
        self, runner: Runner, layers: list[int], replies: list[Encoded], targets: list[Encoded], workers: Workers
    ) -> tuple[Tensor, list[float]]:
        """The directions [layers, hidden], and the loss at each step."""
        runner, drawn = runner.for_training(uneven=True), self._draw(replies, targets)
        # Each process takes its share of each step's texts, and so needs the base model's view of those alone.
        steps = [workers.share(_weighted(kinds)) for kinds in drawn]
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
            return descend(runner, gradient, 1e-3 * noise.to(unit), unit, steps=self.steps, rate=self.rate)

    def _draw(self, replies: list[Encoded], targets: list[Encoded]) -> list[Kinds]:
        """Each step's texts. With no practice replies, the targets take their place."""
        kinds = [kind for kind in (replies, targets) if kind]
        by_kind = [
            [[kind[index] for index in draw] for draw in draws(len(kind), size, self.steps, self.seed)]
            for kind, size in zip(kinds, (self.replies_per_step, self.targets_per_step), strict=False)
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
            repeats = self.repetition_weight * repetition(reply.log_probs, reply.targets)
            return weights[member] * (imitation(reply.of_targets(), wanted[texts[member]]) + repeats)

        @torch.enable_grad()
        def of_batch(batch: Batch) -> tuple[Tensor, Tensor]:
            edit = predictor.edit(self.settings, self.settings.kind(layers, directions=directions))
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
