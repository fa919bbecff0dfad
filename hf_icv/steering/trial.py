"""Score texts under a shift that belongs to no adapter yet, for calibrating and training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hf_icv.models.batches import Batch
from hf_icv.models.encoding import Encoded
from hf_icv.models.hooks import evaluating
from hf_icv.models.likelihood import Predictions, log_likelihoods, predict
from hf_icv.models.runner import Runner
from hf_icv.steering.plan import Plan, Shift
from hf_icv.steering.rules import RuleName
from hf_icv.steering.runtime import Runtime


@dataclass(frozen=True)
class Trial:
    """Teacher-forced passes of a base model, in which each token gets the λ that generation would give it."""

    runner: Runner
    runtime: Runtime
    rule: RuleName

    def predict(self, batch: Batch, texts: Sequence[Encoded], shift: Shift | None) -> Predictions:
        plan = None
        if shift is not None:
            plan = Plan(self.rule, [shift])
            plan.locate(len(batch.offsets), batch.offsets)
        with self.runtime.following(plan):
            return predict(self.runner, batch, texts)

    def predict_each(self, texts: Sequence[Encoded], shift: Shift | None) -> list[Predictions]:
        """The predictions for each text, in order."""
        found: dict[int, Predictions] = {}
        for batch, predictions in self.runner.map(lambda batch: self.predict(batch, texts, shift), texts):
            counts = predictions.owners.bincount(minlength=len(batch.members)).tolist()
            parts = zip(*(field.split(counts) for field in predictions), strict=True)
            found |= {member: Predictions(*part) for member, part in zip(batch.members, parts, strict=True)}
        return [found[index] for index in range(len(texts))]

    def log_likelihoods(self, texts: Sequence[Encoded], shift: Shift | None) -> Tensor:
        return log_likelihoods(self.runner, texts, lambda batch: self.predict(batch, texts, shift))


class Change(NamedTuple):
    """Means per token, in nats."""

    kl: float
    """KL(base ‖ steered)"""
    surprise: float
    """How much more the steered model's next token would surprise the base model than its own would."""


class Divergence:
    """How predictions change along some texts. The base model's pass is made once."""

    def __init__(self, trial: Trial, texts: Sequence[Encoded]) -> None:
        self.trial, self.texts = trial, texts
        with evaluating(trial.runner.model):
            self.base = trial.predict_each(texts, None)

    def __call__(self, shift: Shift | None, prompts: Sequence[tuple[int, ...]] | None = None) -> Change:
        """`prompts` replace the texts' own, to measure what prompting does."""
        texts = self.texts if prompts is None else list(map(Encoded.after, self.texts, prompts))
        with evaluating(self.trial.runner.model):
            pairs = zip(self.base, self.trial.predict_each(texts, shift), strict=True)
            changes = torch.cat([_compare(base.log_probs, other.log_probs) for base, other in pairs])
        return Change(*changes.mean(dim=0).tolist())


def _compare(base: Tensor, steered: Tensor) -> Tensor:
    """[tokens, 2] from log-probabilities. A token that the base rules out adds nothing."""
    possible, p = base > torch.finfo(torch.float16).min / 2, base.exp()
    terms = p * (base - steered), (p - steered.exp()) * base
    return torch.stack([torch.where(possible, term, 0.0).sum(dim=-1) for term in terms], dim=-1)
