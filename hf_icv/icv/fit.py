"""`fit_icv`: from demonstrations to a steering vector."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias, get_args

import torch
from torch import Tensor, nn

from hf_icv.icv.demonstrations import Pairs, check_pairs, check_texts, encode_pairs, encode_texts
from hf_icv.linalg.eigen import principal_shift
from hf_icv.models.capture import Read, capture
from hf_icv.models.encoding import Encoded
from hf_icv.models.layout import resolve_layers
from hf_icv.models.runner import Runner
from hf_icv.steering.vector import SteeringVector

Method: TypeAlias = Literal["pca", "mean"]


def fit_icv(
    model: nn.Module,
    tokenizer: Any,
    pairs: Pairs | None = None,
    *,
    sources: Iterable[str] | None = None,
    targets: Iterable[str] | None = None,
    method: Method = "mean",
    read: Read = "mean",
    layers: Iterable[int] | None = None,
    batch_size: int | None = None,
    blocks: str | None = None,
) -> SteeringVector:
    """Fit a vector that steers from the sources towards the targets.

    Args:
        pairs: `(source, target)`, `(prompt, source, target)`, or mappings with those keys. With a prompt and
            a chat model, the texts are read as the assistant's replies.
        sources, targets: Unpaired examples, instead of `pairs`. The counts may differ.
        method: `"mean"` for the mean difference, or `"pca"` for the differences' top singular vector.
        read: Read each text at its `"last"` token, or as the `"mean"` over its own tokens.
        layers: The blocks to fit. All by default.
        batch_size: The most texts in one forward pass. By default a token budget decides.
        blocks: The dotted path of the model's list of blocks, where it is not found by itself.
    """
    for name, value, kind in (("method", method, Method), ("read", read, Read)):
        if value not in get_args(kind):
            raise ValueError(f"{name} must be one of {get_args(kind)}, not {value!r}.")
    runner = Runner(model, batch_size=batch_size, blocks=blocks)
    chosen = resolve_layers(layers, runner.layout.depth)

    if pairs is not None and sources is None and targets is None:
        encoded = encode_pairs(tokenizer, check_pairs(pairs), runner.layout.context)
        directions = _fit_pairs(runner, encoded, chosen, read, method)
    elif pairs is None and sources is not None and targets is not None:
        if method != "mean":
            raise ValueError(f"method={method!r} needs pairs. For unpaired examples, use method='mean'.")
        directions = _fit_unpaired(runner, tokenizer, sources, targets, chosen, read)
    else:
        raise ValueError("Give the demonstrations either as pairs, or as both sources= and targets=.")
    return SteeringVector(dict(zip(chosen, directions, strict=True)))


def _fit_pairs(
    runner: Runner, pairs: Sequence[tuple[Encoded, Encoded]], layers: list[int], read: Read, method: Method
) -> Tensor:
    differences = (chunk[:, 1] - chunk[:, 0] for chunk in capture(runner, pairs, layers, read))
    if method == "pca":
        return principal_shift(torch.cat(list(differences)).flatten(1)).view(len(layers), -1)
    return _total(differences) / len(pairs)


def _fit_unpaired(
    runner: Runner,
    tokenizer: Any,
    sources: Iterable[str],
    targets: Iterable[str],
    layers: list[int],
    read: Read,
) -> Tensor:
    sides = [
        encode_texts(tokenizer, check_texts(texts, name), runner.layout.context, name)
        for name, texts in (("sources", sources), ("targets", targets))
    ]
    if sorted(sides[0]) == sorted(sides[1]):
        raise ValueError(
            "sources and targets hold the same texts, so there is no difference to steer by. "
            "Give targets in the manner that you want, and sources without it."
        )
    source, target = (
        _total(capture(runner, [[text] for text in texts], layers, read))[0] / len(texts) for texts in sides
    )
    return target - source


def _total(chunks: Iterable[Tensor]) -> Tensor:
    return sum((chunk.sum(dim=0, dtype=torch.float64) for chunk in chunks), torch.zeros(()))
