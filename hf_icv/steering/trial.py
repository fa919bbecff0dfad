"""Score texts under a shift that belongs to no adapter yet, for calibrating and training."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_icv.models.batches import Batch
from hf_icv.models.encoding import Encoded
from hf_icv.models.hooks import evaluating
from hf_icv.models.likelihood import Predictions, predict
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


class Divergence:
    """The mean KL(base ‖ steered) per token of some texts. The base model's pass is made once."""

    def __init__(self, trial: Trial, texts: Sequence[Encoded]) -> None:
        self.trial, self.texts = trial, texts
        with evaluating(trial.runner.model):
            self.base = list(
                trial.runner.map(lambda batch: trial.predict(batch, texts, None).log_probs, texts)
            )
        self.tokens = sum(len(log_probs) for _, log_probs in self.base)

    def __call__(self, shift: Shift) -> float:
        total = 0.0
        with evaluating(self.trial.runner.model):
            for batch, base in self.base:
                total += float(
                    kl_per_token(base, self.trial.predict(batch, self.texts, shift).log_probs).sum()
                )
        return total / self.tokens


def kl_per_token(base: Tensor, steered: Tensor) -> Tensor:
    """KL(base ‖ steered) from log-probabilities. A token that the base rules out adds nothing."""
    return torch.where(base.isneginf(), 0.0, base.exp() * (base - steered)).sum(dim=-1)
