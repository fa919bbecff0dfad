"""Score texts under an edit that belongs to no adapter yet, for calibrating and training."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hf_icv.backbone.batches import Batch
from hf_icv.backbone.core import unwrap
from hf_icv.backbone.devices import send
from hf_icv.backbone.modes import evaluating
from hf_icv.interventions.base import Intervention
from hf_icv.interventions.vector import SteeringVector
from hf_icv.passes.generation import continue_greedily
from hf_icv.passes.likelihood import Keep, Predictions, log_likelihoods, predict
from hf_icv.passes.runner import Runner
from hf_icv.runtime.frame import Frame
from hf_icv.runtime.hooks import SteeringHooks
from hf_icv.runtime.plan import Edit, Plan
from hf_icv.runtime.settings import Settings
from hf_icv.tokens.encoding import Encoded


@dataclass(frozen=True)
class Predictor:
    """Teacher-forced passes of a base model, in which each token gets the λ that generation would give it."""

    runner: Runner
    hooks: SteeringHooks

    def edit(self, settings: Settings, tensors: Intervention | SteeringVector, multiplier: float = 1.0) -> Edit:
        """What an adapter of these settings would do to this model."""
        factor = send(torch.tensor([multiplier], dtype=torch.float32), self.runner.device)
        return Edit.of(settings, settings.rule_class.of(tensors), self.runner.layout, factor)

    def predict(self, batch: Batch, texts: Sequence[Encoded], edit: Edit | None, keep: Keep = "target") -> Predictions:
        """For one batch of the `texts`. `None` leaves the model unsteered."""
        steering = self.hooks.following(None if edit is None else Plan([edit]), Frame.of_one_request(batch.offsets))
        return predict(self.runner, batch, texts, keep, steering)

    def predict_each(self, texts: Sequence[Encoded], edit: Edit | None, keep: Keep) -> list[Predictions]:
        """The predictions for each text, in order."""
        found: dict[int, Predictions] = {}
        for batch, predictions in self.runner.map(lambda batch: self.predict(batch, texts, edit, keep), texts):
            found |= zip(batch.members, predictions.split(), strict=True)
        return [found[index] for index in range(len(texts))]

    def log_likelihoods(self, texts: Sequence[Encoded], edit: Edit | None) -> Tensor:
        """log p(text | context) for each text."""
        return log_likelihoods(self.runner, texts, lambda batch: self.predict(batch, texts, edit))

    def continue_greedily(
        self, prompts: Sequence[tuple[int, ...]], new_tokens: Sequence[int], edit: Edit | None
    ) -> list[Encoded]:
        """Under an edit whose λ is the same for every token."""
        frame = Frame.of_one_request(torch.zeros(1, 1, dtype=torch.long, device=self.runner.device))
        with self.hooks.following(None if edit is None else Plan([edit]), frame):
            return continue_greedily(self.runner, prompts, new_tokens, None)


@contextmanager
def predicting(runner: Runner) -> Iterator[Predictor]:
    """A predictor whose hooks are removed afterwards."""
    with closing(SteeringHooks(runner.model, runner.layout)) as hooks:
        yield Predictor(runner, hooks)


class Change(NamedTuple):
    """Means per token, in nats."""

    kl: float
    """KL(base ‖ steered)"""
    surprise: float
    """How much more the steered model's next token would surprise the base model than its own would."""

    @property
    def cost(self) -> float:
        """At equal KL, a vector towards words that the model finds odd harms fluency more than one towards words
        that it finds likely. The second is let go further, up to twice as far."""
        return max(self.kl + self.surprise, self.kl / 2)


class VerdictChange(NamedTuple):
    """Means over verdicts."""

    kl: float
    cost: float
    """The share of the probability that has moved to other classes. A confident model's KL is soon spent on a few."""


class Divergence:
    """How predictions change along some short texts. The base model's pass is made once."""

    budget = 0.65  # the cost that calibration allows by default, in nats a token

    def __init__(self, predictor: Predictor, texts: Sequence[Encoded], reference: Edit | None = None) -> None:
        """With a `reference`, the model under that edit takes the base model's place."""
        self.predictor, self.texts = predictor, texts
        with evaluating(predictor.runner.model):
            self.base = predictor.predict_each(texts, reference, "all")

    def __call__(self, edit: Edit | None, prompts: Sequence[tuple[int, ...]] | None = None) -> Change:
        """`prompts` replace the texts' own, to measure what prompting does."""
        texts = self.texts if prompts is None else list(map(Encoded.after, self.texts, prompts))
        with evaluating(self.predictor.runner.model):
            pairs = zip(self.base, self.predictor.predict_each(texts, edit, "all"), strict=True)
            changes = torch.cat([_compare(base.log_probs, other.log_probs) for base, other in pairs])
        return Change(*changes.mean(dim=0).tolist())


class VerdictDivergence:
    """As `Divergence`, for a model that does not generate: how its logits for some texts change."""

    budget = 0.25  # where half the texts are of each of two classes, half of one class changes sides

    def __init__(self, predictor: Predictor, texts: Sequence[tuple[int, ...]]) -> None:
        self.predictor, self.texts = predictor, [Encoded(ids, len(ids)) for ids in texts]
        self.base = self._log_probs(None)

    def __call__(self, edit: Edit) -> VerdictChange:
        steered = self._log_probs(edit)
        moved = (self.base.exp() - steered.exp()).abs().sum(dim=-1) / 2
        return VerdictChange(float(_compare(self.base, steered)[:, 0].mean()), float(moved.mean()))

    def _log_probs(self, edit: Edit | None) -> Tensor:
        """[verdicts, classes], with one verdict for each text or for each token. Not every head takes padding."""
        runner, plan, found = self.predictor.runner, None if edit is None else Plan([edit]), []
        frame = Frame.of_one_request(torch.zeros(1, 1, dtype=torch.long, device=runner.device))
        for ids, *_ in self.texts:
            with evaluating(runner.model), self.predictor.hooks.following(plan, frame):
                logits = getattr(runner.model(input_ids=torch.tensor([ids], device=runner.device)), "logits", None)
            if logits is None or logits.shape[-1] < 2:
                raise NoLogits(
                    f"Calibrating needs logits over several classes, and {type(unwrap(runner.model)).__name__} gives "
                    "none. Set the config's strength by trying a few."
                )
            found.append(logits.flatten(0, -2).float().log_softmax(dim=-1))
        return torch.cat(found)


class NoLogits(ValueError):
    """The model gives nothing that calibration could measure."""


def _compare(base: Tensor, steered: Tensor) -> Tensor:
    """[tokens, 2] from log-probabilities. A token that the base rules out adds nothing."""
    possible, p = base > torch.finfo(torch.float16).min / 2, base.exp()
    terms = p * (base - steered), (p - steered.exp()) * base
    return torch.stack([torch.where(possible, term, 0.0).sum(dim=-1) for term in terms], dim=-1)
