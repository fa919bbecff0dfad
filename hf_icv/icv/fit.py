"""`fit_icv`: from demonstrations to a steering vector."""

from collections.abc import Iterable
from typing import Any, Literal, TypeAlias, get_args

import torch
from torch import Tensor, nn

from hf_icv.icv.demonstrations import (
    LEAD_IN,
    Demonstration,
    Pairs,
    are_replies,
    check_pairs,
    encode_pairs,
    encode_unpaired,
)
from hf_icv.icv.preference import refine
from hf_icv.linalg.eigen import principal_shift
from hf_icv.models.capture import Read, capture
from hf_icv.models.layout import require_head, resolve_layers
from hf_icv.models.runner import Runner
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
    """
    for name, value, kind in (("method", method, Method), ("read", read or "mean", Read)):
        if value not in get_args(kind):
            raise ValueError(f"{name} must be one of {get_args(kind)}, not {value!r}.")
    runner = Runner(model, batch_size=batch_size, blocks=blocks)
    chosen = resolve_layers(layers, runner.layout.depth)

    if pairs is not None and sources is None and targets is None:
        directions = _fit_pairs(runner, tokenizer, check_pairs(pairs), chosen, read, method, lead_in, seed)
    elif pairs is None and sources is not None and targets is not None:
        if method != "mean":
            raise ValueError(f"method={method!r} needs pairs. For unpaired examples, use method='mean'.")
        sides = encode_unpaired(tokenizer, sources, targets, runner.layout.context, lead_in)
        read = read or ("last" if lead_in is None else "mean")
        source, target = (
            _total(capture(runner, [[text] for text in texts], chosen, read))[0] / len(texts) for texts in sides
        )
        directions = target - source
    else:
        raise ValueError("Give the demonstrations either as pairs, or as both sources= and targets=.")
    return SteeringVector(dict(zip(chosen, directions, strict=True)))


def _fit_pairs(
    runner: Runner,
    tokenizer: Any,
    pairs: list[Demonstration],
    layers: list[int],
    read: Read | None,
    method: Method,
    lead_in: str | None,
    seed: int,
) -> Tensor:
    if method == "preference":
        require_head(runner.model, "method='preference'")
        lead_in = lead_in or LEAD_IN  # a text's first token needs something to be predicted from
    replies, context = are_replies(pairs), runner.layout.context
    read = read or ("mean" if replies or lead_in is not None else "last")
    chunks = capture(runner, encode_pairs(tokenizer, pairs, context, lead_in), layers, read)
    differences = (chunk[:, 1] - chunk[:, 0] for chunk in chunks)
    if method == "pca":
        return principal_shift(torch.cat(list(differences)).flatten(1)).view(len(layers), -1)
    mean = _total(differences) / len(pairs)
    if method == "mean":
        return mean
    encoded = encode_pairs(tokenizer, pairs, context, lead_in, end_turn=True)
    return refine(runner, encoded, layers, mean, replies=replies, seed=seed)


def _total(chunks: Iterable[Tensor]) -> Tensor:
    return sum((chunk.sum(dim=0, dtype=torch.float64) for chunk in chunks), torch.zeros(()))
