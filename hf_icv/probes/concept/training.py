"""Train attention pooling at every candidate block, on one span of each text, and score whole texts with it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, compress, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hf_icv.backbone.devices import send
from hf_icv.maths.pooling import fit_pooling, pooled
from hf_icv.maths.solvers import discriminant
from hf_icv.passes.capture import by_layer
from hf_icv.passes.runner import Runner
from hf_icv.probes.concept.detector import along, in_spans, read_tokens, span_table
from hf_icv.probes.concept.readings import FOLDS, Readings
from hf_icv.probes.concept.turns import Reading
from hf_icv.progress import progress

SPAN = 24  # tokens, or about a sentence. Pooling over a whole chat would dilute one request.
# Each further span is a further chance of a false alarm. Taking the whole log of its rank from its log-odds would
# suit independent spans, and misses many requests late in a chat.
DISCOUNT = 0.5
_SHRINKAGE = 3.0
_LIKE_THE_CONCEPT = 0.1  # the quantile of the concept's spans above which an everyday span may have it too


class Pooler(NamedTuple):
    """The fits at one block: without each fold, and then with all."""

    weights: Tensor
    """[hidden, fits, 2]"""
    intercepts: Tensor
    gap: Tensor
    """Between the classes' mean activations."""


def fit_poolers(
    runner: Runner, readings: Readings, everyday: Sequence[Reading], lead: int | None, layers: Sequence[int]
) -> dict[int, Pooler]:
    telling, others = _choose_spans(runner, readings, everyday, lead, layers[len(layers) // 2])
    texts, home = telling + others, runner.home
    ends = list(accumulate((len(text.places) for text in texts), initial=0))
    spans = span_table([range(*each) for each in pairwise(ends)], SPAN)
    labels = torch.cat([readings.labels.float(), torch.zeros(len(others))])
    used = torch.cat([readings.folds, torch.full((len(others),), -1)]) != torch.arange(FOLDS + 2)[:, None]
    shares = _shares_of_gap(spans[: len(telling)], readings.labels, ends[-1])
    spans, labels, used, shares = (send(each, home) for each in (spans, labels, used.float(), shares))

    found = _progress(read_tokens(runner, texts, lead, layers, lambda _, hidden: hidden), len(texts))
    chunks, shape = (each.transpose(0, 1)[:, None] for each in found), (ends[-1], 1, len(layers), runner.layout.width)
    with by_layer(chunks, shape, home) as stored:
        return {
            layer: Pooler(*fit_pooling(normalize(x[:, 0], dim=1), spans, labels, used), shares @ x[:, 0])
            for layer, x in zip(progress(layers, desc="Fitting layers", unit="layer"), stored, strict=True)
        }


def unseen_scores(runner: Runner, readings: Readings, lead: int | None, poolers: Mapping[int, Pooler]) -> list[Tensor]:
    """For each text, [blocks, spans]: the scores by the fit that has not seen it."""

    def read(layer: int, hidden: Tensor) -> Tensor:
        return along(hidden, poolers[layer].weights.flatten(1)).view(len(hidden), -1, 2).transpose(0, 1)

    found = _progress(read_tokens(runner, readings.texts, lead, list(poolers), read), len(readings.texts))
    intercepts = torch.stack([each.intercepts for each in poolers.values()])
    scores = [
        pooled(in_spans(tokens[:, fold], text, SPAN)) + intercepts[:, fold, None]
        for tokens, text, fold in zip(found, readings.texts, readings.folds.tolist(), strict=True)
    ]
    return list(torch.cat(scores, dim=1).cpu().double().split([each.shape[1] for each in scores], dim=1))


def _choose_spans(
    runner: Runner, readings: Readings, everyday: Sequence[Reading], lead: int | None, layer: int
) -> tuple[list[Reading], list[Reading]]:
    """By a first rough direction: the span of each text that is most like the concept, and the everyday ones unlike it.

    One span a text keeps the memory from growing with the texts' length.
    """
    texts, count = [*readings.texts, *everyday], len(readings.texts)
    spans = [text.spans(SPAN) for text in texts]
    found = _progress(read_tokens(runner, texts, lead, [layer], lambda _, x: normalize(x, dim=1)), len(texts))
    means = [
        torch.stack([part.mean(dim=0) for part in tokens[0].split(list(map(len, own)))])
        for tokens, own in zip(found, spans, strict=True)
    ]
    classes = [(readings.labels == label) & (readings.folds < FOLDS) for label in (1, 0)]
    with_it, without = (list(compress(means, members.tolist())) for members in classes)
    centres = [torch.stack([text.mean(dim=0) for text in side]).mean(dim=0) for side in (with_it, without)]
    direction = discriminant(centres[0] - centres[1], torch.cat(without), _SHRINKAGE)
    scores = (torch.cat(means) @ direction).cpu().split(list(map(len, spans)))

    limit = torch.stack([own.max() for own in scores[:count]])[classes[0]].quantile(_LIKE_THE_CONCEPT)
    each = list(zip(texts, spans, scores, strict=True))
    return (
        [text.only(own[int(values.argmax())]) for text, own, values in each[:count]],
        [text.only(span) for text, own, values in each[count:] for at, span in enumerate(own) if values[at] < limit],
    )


def _shares_of_gap(spans: Tensor, labels: Tensor, tokens: int) -> Tensor:
    """[tokens]: weights for the gap between the classes' means. A first token may be outsize, so it has none."""
    counts = spans >= 0
    counts[:, 0] = ~counts[:, 1]
    of_text = labels / labels.sum() - (1 - labels) / (1 - labels).sum()
    weights = of_text[:, None] * counts / counts.sum(dim=1, keepdim=True)
    return torch.zeros(tokens).index_put((spans[counts],), weights[counts].float())


def _progress(results: Iterator[Tensor], count: int) -> Iterable[Tensor]:
    bar: Iterable[Tensor] = progress(results, total=count, desc="Reading activations", unit="text")
    return bar
