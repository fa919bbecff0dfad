"""What every fit of a truth probe does with the blocks: read them all once, and work on each."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple, TypeAlias, TypeVar

from torch import Tensor

from hf_icv.backbone.workers import Workers
from hf_icv.passes.capture import by_layer, capture
from hf_icv.passes.runner import Runner
from hf_icv.probes.readout import Readout
from hf_icv.probes.truth.config import ProbeConfig
from hf_icv.probes.truth.familiarity import Familiarity
from hf_icv.probes.truth.method import TruthMethod
from hf_icv.probes.truth.negation.evidence import Negations
from hf_icv.probes.truth.statements import Texts
from hf_icv.probes.validation import Validation
from hf_icv.progress import progress

Result = TypeVar("Result")
Activations: TypeAlias = Callable[[int], Tensor]
"""Gives a layer's [examples, texts, hidden], on the runner's `home`."""


class Fitted(NamedTuple):
    """All that a probe is made of."""

    config: ProbeConfig
    """The user's, with what it left open settled."""
    reader: TruthMethod
    readouts: dict[int, Readout]
    layer: int
    validation: Validation
    familiarity: Familiarity
    supervised: bool
    negations: Negations | None = None


@contextmanager
def read_layers(runner: Runner, texts: Texts, layers: Sequence[int], workers: Workers) -> Iterator[Activations]:
    """From one pass over the data, whose examples the workers share out."""
    shape = (len(texts), len(texts[0]), len(layers), runner.layout.width)
    with by_layer(capture(runner, texts, layers, "last", workers), shape, runner.home) as stored:
        yield lambda layer: stored[layers.index(layer)]


def map_layers(work: Callable[[int], Result], layers: Sequence[int], workers: Workers) -> dict[int, Result]:
    """`work` on each layer, which the workers share out."""
    mine = progress(workers.share(layers), desc="Fitting layers", unit="layer")
    return dict(zip(layers, chain.from_iterable(workers.gather(lambda: list(map(work, mine)))), strict=True))
