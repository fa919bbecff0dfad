"""Teacher-forced probabilities of texts."""

import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hf_icv.models.batches import Batch
from hf_icv.models.core import unwrap
from hf_icv.models.encoding import Encoded
from hf_icv.models.modes import evaluating
from hf_icv.models.runner import Runner


class Predictions(NamedTuple):
    """The model's prediction for each of the texts' own tokens in a batch."""

    log_probs: Tensor  # [tokens, vocabulary]
    targets: Tensor  # [tokens], the ids that came
    owners: Tensor  # [tokens], the place in `batch.members` of each token's text

    def of_targets(self) -> Tensor:
        """[tokens]: the log-probability of the token that came."""
        return self.log_probs.gather(1, self.targets[:, None])[:, 0]

    def per_text(self, values: Tensor, count: int) -> Tensor:
        """Sum one value a token into one a text."""
        return values.new_zeros(count).index_add(0, self.owners, values)


def predict(runner: Runner, batch: Batch, texts: Sequence[Encoded]) -> Predictions:
    """Nothing predicts a token with no context, so a text's first token is skipped if it has none."""
    entries = [
        (slots[place - 1], texts[member].ids[place], owner)
        for owner, (member, slots) in enumerate(zip(batch.members, batch.slots, strict=True))
        for place in range(max(texts[member].start, 1), len(slots))
    ]
    slots, targets, owners = torch.tensor(entries, dtype=torch.long).view(-1, 3).to(runner.device).T
    width = batch.offsets.shape[1]
    rows, columns = slots // width, slots % width
    options = {}
    if "logits_to_keep" in inspect.signature(unwrap(runner.model).forward).parameters:
        options["logits_to_keep"], columns = columns.unique(return_inverse=True)
    logits = runner.forward(batch, **options).logits.to(runner.device)
    if not options:
        logits = logits[:, -width:]  # prompt tuning puts its own positions first
    return Predictions(logits[rows, columns].float().log_softmax(dim=-1), targets, owners)


def log_likelihoods(
    runner: Runner, texts: Sequence[Encoded], predictor: Callable[[Batch], Predictions] | None = None
) -> Tensor:
    """log p(text | context) for each text, by `predict` or by a steered `predictor`."""

    def score(batch: Batch) -> Tensor:
        predictions = predictor(batch) if predictor else predict(runner, batch, texts)
        return predictions.per_text(predictions.of_targets(), len(batch.members)).cpu()

    totals = torch.zeros(len(texts), dtype=torch.float32, device="cpu")
    with evaluating(runner.model):
        for batch, scores in runner.map(score, texts):
            totals[batch.members] = scores
    return totals
