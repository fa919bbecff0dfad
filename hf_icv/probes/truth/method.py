"""`TruthMethod`: what a method of finding truth reads of a statement, and how it fits and scores that."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

from torch import Tensor

from hf_icv.backbone.devices import send
from hf_icv.backbone.layout import Layout
from hf_icv.maths.vincs import Weights
from hf_icv.probes.base import check_one_stack
from hf_icv.probes.readout import Readout
from hf_icv.probes.truth.config import ProbeConfig
from hf_icv.probes.truth.familiarity import Familiarity
from hf_icv.probes.truth.statements import Statement, Texts
from hf_icv.probes.truth.templates import Template
from hf_icv.tokens.chat import has_chat_template
from hf_icv.tokens.tokenizing import Tokenizer


class Rows(NamedTuple):
    """Masks over the examples, with their labels."""

    labels: Tensor
    """NaN where unknown."""
    labelled: bool
    """False if the model's own answers stand in for the labels."""
    held_out: Tensor
    checked: Tensor
    """Those of the held-out examples that are measured."""
    choosing: Tensor
    """Some of the fitted examples, which a trial fit can leave out to choose the block. It may be empty."""


class LayerFit(NamedTuple):
    readout: Readout
    unseen: Tensor
    """The log-odds of some fitted examples, each by a fit without it. They choose the block."""
    labels: Tensor
    """Theirs."""


@dataclass(frozen=True)
class TruthMethod(ABC):
    """Its name in `hf_icv.registry.TRUTH_METHODS` is a `ProbeConfig`'s `method`.

    Activations `x` are [examples, texts, hidden], for the texts that `encode` gave.
    """

    templates: tuple[Template, ...]
    """Empty for a probe of clusters."""
    chat: bool

    reads_answers: ClassVar[bool]
    """Whether it contrasts a negative with a positive answer, which unlabelled examples can take part in."""
    fixed_weights: ClassVar[Weights | None] = None
    """α, β, γ and σ, if the method is a special case of VINC-S."""

    @classmethod
    def for_fit(cls, templates: tuple[Template, ...], chat: bool, tokenizer: Tokenizer) -> Self:
        """Given what the config asks for."""
        return cls(templates, chat)

    @property
    def activations_per_score(self) -> int:
        """How many activations a readout's scorer takes in at once."""
        return 1

    def needs_labels(self, config: ProbeConfig) -> bool:
        return True

    @abstractmethod
    def encode(self, tokenizer: Tokenizer, statements: Sequence[Statement], layout: Layout) -> Texts:
        """What to read of each statement."""

    @abstractmethod
    def fit_layer(self, x: Tensor, rows: Rows, config: ProbeConfig) -> LayerFit:
        """From the examples that are not held out."""

    @abstractmethod
    def choose_layer(self, unseen: Mapping[int, Tensor], labels: Tensor) -> int:
        """From each layer's `LayerFit.unseen`."""

    @abstractmethod
    def project(self, readout: Readout, x: Tensor) -> Tensor:
        """What `Probe.projections` returns."""

    @abstractmethod
    def log_odds(self, readout: Readout, x: Tensor) -> Tensor:
        """[examples]"""

    def unfamiliar(self, familiarity: Familiarity, x: Tensor) -> Tensor:
        """[examples]"""
        return familiarity.unfamiliar(x)


def select(x: Tensor, mask: Tensor) -> Tensor:
    """`x[mask]`, for a mask on the host. Indexing by a mask would wait for the device."""
    return x[send(mask.nonzero()[:, 0], x.device)]


def check_readable(method: TruthMethod, tokenizer: Tokenizer, layout: Layout) -> None:
    check_one_stack(layout)
    if method.chat and not has_chat_template(tokenizer):
        raise ValueError("chat=True needs a chat template, and this tokenizer has none. Use a chat model.")
