"""`fit_icv`: from demonstrations to a steering vector."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias, get_args

import torch
from torch import Tensor, nn

from hf_icv.fitting.demonstrations import (
    LEAD_IN,
    Pairs,
    are_replies,
    check_pairs,
    encode_pairs,
    encode_unpaired,
)
from hf_icv.fitting.preference import refine
from hf_icv.linalg.eigen import principal_shift
from hf_icv.models.capture import Read, capture
from hf_icv.models.encoding import Encoded
from hf_icv.models.layout import require_head, resolve_layers, warn_if_steered
from hf_icv.models.runner import Runner
from hf_icv.models.store import by_layer
from hf_icv.models.workers import ALONE, Workers
from hf_icv.steering.vector import SteeringVector

Method: TypeAlias = Literal["pca", "mean", "preference"]


def fit_icv(
    model: nn.Module,
    tokenizer: Any,
    pairs: Pairs | None = None,
    *,
    sources: Iterable[str] | None = None,
    targets: Iterable[str] | None = None,
    method: Method = "mean",
    read: Read | None = None,
    layers: Iterable[int] | None = None,
    batch_size: int | None = None,
    blocks: str | None = None,
    lead_in: str | None = None,
    seed: int = 0,
    distributed: bool = True,
) -> SteeringVector:
    """Fit a vector that steers from the sources towards the targets.

    Args:
        pairs: `(source, target)`, `(prompt, source, target)`, or mappings with those keys. With a prompt and
            a chat model, the texts are read as the assistant's replies.
        sources, targets: Unpaired examples, instead of `pairs`. The counts may differ.
        method: `"mean"` for the mean difference, `"pca"` for the differences' top singular vector, or
            `"preference"` for the mean refined by gradient steps on the vector alone.
        read: Read each text at its `"last"` token, or as the `"mean"` over its own tokens. By default,
            the last token if the text stands alone, and the mean if a prompt or a lead-in comes before it.
        layers: The blocks to fit. All by default.
        batch_size: The most texts in one forward pass. By default a token budget decides.
        blocks: The dotted path of the model's list of blocks, where it is not found by itself.
        lead_in: Words to put before each text that has no prompt. They keep the text off the first position,
            whose activations are huge in many models.
        seed: For the order in which `"preference"` takes the pairs.
        distributed: Under `accelerate launch` or `torchrun`, share the examples out among the processes, which
            must then all make this call.
    """
    for name, value, kind in (("method", method, Method), ("read", read or "mean", Read)):
        if value not in get_args(kind):
            raise ValueError(f"{name} must be one of {get_args(kind)}, not {value!r}.")
    warn_if_steered(model)
    runner = Runner(model, batch_size=batch_size, blocks=blocks)
    chosen, context = resolve_layers(layers, runner.layout.depth), runner.layout.context
    workers = Workers.of_job() if distributed else ALONE

    if pairs is None and sources is not None and targets is not None:
        if method != "mean":
            raise ValueError(f"method={method!r} needs pairs. For unpaired examples, use method='mean'.")
        read = read or ("last" if lead_in is None else "mean")
        sides = workers.agree(lambda: encode_unpaired(tokenizer, sources, targets, context, lead_in), chosen, read)
        source, target = (_mean(runner, [[text] for text in texts], chosen, read, workers)[0] for texts in sides)
        return SteeringVector(dict(zip(chosen, target - source, strict=True)))
    if pairs is None or sources is not None or targets is not None:
        raise ValueError("Give the demonstrations either as pairs, or as both sources= and targets=.")

    checked = check_pairs(pairs)
    if method == "preference":
        require_head(model, "method='preference'")
        lead_in = lead_in or LEAD_IN  # a text's first token needs something to be predicted from
    replies = are_replies(checked)
    read = read or ("mean" if replies or lead_in is not None else "last")
    encoded = workers.agree(lambda: encode_pairs(tokenizer, checked, context, lead_in), chosen, read, method)
    if method == "pca":
        differences = (chunk.diff(dim=1) for chunk in capture(runner, encoded, chosen, read, workers))
        with by_layer(differences, (len(encoded), 1, len(chosen), runner.layout.width)) as stored:
            directions = principal_shift(stored)
    else:
        source, target = _mean(runner, encoded, chosen, read, workers)
        directions = target - source
    if method == "preference":
        encoded = encode_pairs(tokenizer, checked, context, lead_in, end_turn=True)
        directions = refine(runner, encoded, chosen, directions, replies=replies, seed=seed)
    return SteeringVector(dict(zip(chosen, directions, strict=True)))


def _mean(
    runner: Runner, examples: Sequence[Sequence[Encoded]], layers: list[int], read: Read, workers: Workers
) -> Tensor:
    """[texts, layers, hidden] in float64, from a running sum in each process."""

    def total() -> Tensor:
        chunks = capture(runner, workers.share(examples), layers, read)
        return sum((chunk.sum(dim=0, dtype=torch.float64) for chunk in chunks), torch.zeros(()))

    return sum(workers.gather(total), torch.zeros(())) / len(examples)
