"""Teacher-forced probabilities of texts, in memory that does not grow with tokens × vocabulary."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hf_icv.backbone.batches import Batch
from hf_icv.backbone.core import unwrap, vocabulary_size
from hf_icv.backbone.devices import send
from hf_icv.backbone.hooks import Feeder, hooked
from hf_icv.backbone.modes import evaluating
from hf_icv.passes.runner import Runner
from hf_icv.tokens.encoding import Encoded

Keep: TypeAlias = Literal["target", "best", "seen", "all"] | Callable[[Tensor, Tensor], Tensor]
"""Whose log-probabilities to keep at each position.

The token that came, that one and the likeliest, any that came in the batch, or all. Or a function picks them,
given the log-probabilities at some positions and the tokens that came.
"""

_LOGITS_AT_ONCE = 2**24


class Predictions(NamedTuple):
    """The model's prediction for each of the texts' own tokens in a batch."""

    log_probs: Tensor  # [tokens, kept]
    targets: Tensor  # [tokens], the column of the token that came
    sizes: list[int]  # how many of the tokens each of the batch's texts has

    def of_targets(self) -> Tensor:
        """[tokens]: the log-probability of the token that came."""
        return self.log_probs.gather(1, self.targets[:, None])[:, 0]

    def split(self) -> list["Predictions"]:
        """One for each text."""
        parts = zip(self.log_probs.split(self.sizes), self.targets.split(self.sizes), strict=True)
        return [Predictions(log_probs, targets, [len(targets)]) for log_probs, targets in parts]

    def per_text(self, values: Tensor) -> Tensor:
        """Sum one value a token into one a text."""
        owners = send(torch.repeat_interleave(torch.tensor(self.sizes)), values.device)
        return values.new_zeros(len(self.sizes)).index_add(0, owners, values)


def predict(
    runner: Runner,
    batch: Batch,
    texts: Sequence[Encoded],
    keep: Keep = "target",
    during: AbstractContextManager[None] | None = None,
    **options: Any,
) -> Predictions:
    """Nothing predicts a token with no context, so a text's first token is skipped if it has none.

    `during` is entered for the pass over the batch, and not for those that only run the head. The `options` go to that
    pass too.
    """
    entries = [
        (slots[place - 1], texts[member].ids[place], owner)
        for owner, (member, slots) in enumerate(zip(batch.members, batch.slots, strict=True))
        for place in range(max(texts[member].start, 1), len(slots))
    ]
    # Sorting out the indices on the host saves waiting for the device.
    slots, targets, owners = torch.tensor(entries, dtype=torch.long).view(-1, 3).T
    sizes = owners.bincount(minlength=len(batch.members)).tolist()
    seen, among_seen, targets = (send(ids, runner.device) for ids in (*targets.unique(return_inverse=True), targets))

    def kept(logits: Tensor, ids: Tensor) -> Tensor:
        log_probs = logits.to(runner.device).float().log_softmax(dim=-1)
        if callable(keep):
            return keep(log_probs, ids)
        if keep == "target":
            return log_probs.gather(1, ids[:, None])
        if keep == "best":
            return log_probs.gather(1, torch.stack([ids, log_probs.argmax(dim=1)], dim=1))
        return log_probs[:, seen] if keep == "seen" else log_probs

    def kept_from(hidden: Tensor, ids: Tensor) -> Tensor:
        return kept(_apply_head(runner, hidden), ids)

    size = max(1, _LOGITS_AT_ONCE // vocabulary_size(runner.model))
    with during or nullcontext():
        logits, waiting = _first_logits(runner, batch, slots, size, options)
    parts = [kept(logits, targets[: len(logits)])]
    # A backward pass computes each later part again, so that none has to be held for it.
    for hidden, ids in zip(waiting, targets[len(logits) :].split(size), strict=False):
        parts.append(checkpoint(kept_from, hidden, ids, use_reentrant=False, preserve_rng_state=False))
    columns = among_seen if keep == "seen" else targets if keep == "all" else torch.zeros_like(targets)
    return Predictions(torch.cat(parts), columns, sizes)


def _first_logits(
    runner: Runner, batch: Batch, slots: Tensor, size: int, options: dict[str, Any]
) -> tuple[Tensor, Sequence[Tensor]]:
    """Logits [tokens, vocabulary] for the first `size` slots, and the head's inputs for the rest, in parts."""
    distinct, places = slots[:size].unique(return_inverse=True)  # texts that share a prefix share its slots
    rest: list[Tensor] = []

    def at(values: Tensor, slots: Tensor) -> Tensor:
        own = values[:, -batch.offsets.shape[1] :]  # prompt tuning puts its own positions first
        return own.flatten(0, 1)[send(slots, values.device)]

    def first_part(args: Any, _: Any) -> tuple[Any, ...] | None:
        if not args:
            return None
        rest.append(at(args[0], slots[size:]))
        return at(args[0], distinct)[None], *args[1:]

    with hooked(Feeder(first_part), {}, unwrap(runner.model).get_output_embeddings()):
        logits = runner.forward(batch, **options).logits
    if not rest:  # the model never calls its head as a module, and has made all the logits already
        return at(logits, slots), ()
    return logits[0, send(places, logits.device)], rest[0].split(size) if len(rest[0]) else ()


def _apply_head(runner: Runner, hidden: Tensor) -> Tensor:
    """By a pass over one token, so that whatever the model does after its head, such as capping, is done too."""
    core = unwrap(runner.model)
    inputs = runner.layout.task.inputs(torch.ones(1, 1, dtype=torch.long, device=runner.device))
    with hooked(Feeder(lambda args, _: (hidden[None], *args[1:])), {}, core.get_output_embeddings()):
        logits: Tensor = core(**inputs, use_cache=False).logits[0]
    return logits


def log_likelihoods(
    runner: Runner, texts: Sequence[Encoded], predictor: Callable[[Batch], Predictions] | None = None
) -> Tensor:
    """log p(text | context) for each text, by `predict` or by a steered `predictor`."""

    def score(batch: Batch) -> Tensor:
        predictions = predictor(batch) if predictor else predict(runner, batch, texts)
        return predictions.per_text(predictions.of_targets())

    totals = torch.zeros(len(texts), dtype=torch.float32, device=runner.device)
    with evaluating(runner.model):
        for batch, scores in runner.map(score, texts):
            totals[send(batch.members, runner.device)] = scores
    return totals.cpu()
