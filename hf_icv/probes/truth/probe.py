"""`Probe`: score statements, and tell which of them it cannot vouch for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from hf_icv.backbone.core import Model
from hf_icv.maths.vincs import Weights
from hf_icv.passes.capture import capture
from hf_icv.probes.base import BaseProbe, StoredProbe
from hf_icv.probes.readout import Readout
from hf_icv.probes.truth.config import ProbeConfig
from hf_icv.probes.truth.direct import Direct
from hf_icv.probes.truth.familiarity import Familiarity, in_doubt
from hf_icv.probes.truth.method import check_readable
from hf_icv.probes.truth.negation.evidence import Negations
from hf_icv.probes.truth.statements import Statement, check_statements
from hf_icv.probes.truth.templates import CHAT_QUESTION, PLAIN_QUESTION, Template
from hf_icv.records import Name, optional
from hf_icv.registry import TRUTH_METHODS
from hf_icv.tokens.chat import text_tokenizer
from hf_icv.tokens.tokenizing import Tokenizer

CANNOT_TELL = "This probe was saved without the means to tell unfamiliar statements. Fit it again to get them."


_FAMILIARITY = ("centre", "spread", "axes")


class StoredTruth(StoredProbe):
    """A truth probe's `config.json`."""

    kind: Literal["probe"] = "probe"
    method: Name
    term_weights: tuple[float, float, float, float] | None
    erase: tuple[str, ...]
    templates: Annotated[tuple[tuple[str, str, str], ...], Field(max_length=1024)]
    chat: bool
    whiten: bool = optional(False)
    negations: Negations | None = optional()
    familiarity_limit: float | None = optional()
    chosen_on_held_out: bool = optional(False)
    """Whether the examples that validated it also chose its block, so that its figures lean high."""


@dataclass(frozen=True)
class Assessment:
    """The result of `Probe.assess`. Each tensor has an entry for each statement."""

    probability: Tensor
    """P(true), as `score` gives it."""
    unfamiliar: Tensor
    """True where the statement is unlike those that the probe was validated on, which moves its P towards 0.5."""


class Probe(BaseProbe[StoredTruth]):
    """A truth probe. Get one from `fit_probe` or `Probe.from_pretrained`, instead of constructing it."""

    record, card_template, examples_noun = StoredTruth, "probe.md", "statements"

    def __init__(
        self, stored: StoredTruth, readouts: Mapping[int, Readout], familiarity: Familiarity | None = None
    ) -> None:
        super().__init__(stored, readouts)
        self._familiarity = familiarity
        templates = tuple(Template(*parts) for parts in stored.templates)
        method = TRUTH_METHODS.find(stored.method, "The probe's method")
        # Negations serve only the fit. What it found reads a single statement, just as "direct" does.
        self._method = (Direct if stored.negations else method)(templates, stored.chat)

    def __repr__(self) -> str:
        area = self.validation.layers[self.layer].auroc
        return f"Probe(method={self.method!r}, layer={self.layer}, validation_auroc={area:.3f})"

    @property
    def method(self) -> str:
        """The method that was used, which is never `"auto"`."""
        return self.stored.method

    @property
    def config(self) -> ProbeConfig:
        """A config that repeats this fit, with the defaults filled in. For the default fit, it keeps `"auto"`."""
        stored = self.stored
        config = ProbeConfig(
            layers=list(self._readouts),
            validation=stored.validation_share,
            seed=stored.seed,
            chat_template_kwargs=stored.chat_template_kwargs,
        )
        own: dict[str, Any] = {}
        if self._method != Direct((CHAT_QUESTION if stored.chat else PLAIN_QUESTION,), stored.chat):
            own |= {"templates": self._method.templates or "default", "chat": stored.chat}
        if self.method == "vincs":
            own |= Weights(*stored.term_weights or ())._asdict()
        if stored.whiten or (stored.negations and self.method == "vincs"):
            own |= {"whiten": stored.whiten}
        if stored.negations:
            own |= {"contrast": "negations"}
        return replace(config, method=self.method, erase=stored.erase, **own) if own else config

    @property
    def negations(self) -> Negations | None:
        """For a probe that was fitted on negations: who wrote them, and the `evidence` that it found truth."""
        return self.stored.negations

    def score(
        self,
        model: Model,
        tokenizer: Tokenizer,
        statements: Iterable[Statement],
        *,
        layer: int | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """The probability that each statement is true, at the chosen block or at any other fitted `layer`.

        A statement that is unlike those that the probe was validated on always scores between 0.25 and 0.75.
        """
        return self._assess(model, tokenizer, statements, layer, batch_size).probability

    def assess(
        self,
        model: Model,
        tokenizer: Tokenizer,
        statements: Iterable[Statement],
        *,
        layer: int | None = None,
        batch_size: int | None = None,
    ) -> Assessment:
        """Score the statements, and also say which are unfamiliar. It raises for a probe saved in format version 1."""
        if self._familiarity is None:
            raise ValueError(f"{CANNOT_TELL} score() works as it did.")
        return self._assess(model, tokenizer, statements, layer, batch_size)

    def projections(
        self,
        model: Model,
        tokenizer: Tokenizer,
        statements: Iterable[Statement],
        *,
        layer: int | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """The raw projections onto the probe's direction, before they are turned into probabilities.

        A method that compares answers gives the shape `[examples, templates, 2]`, where index 1 is the positive answer.
        `"direct"` and a probe that was fitted on negations give `[examples]`. For clusters, every method gives
        `[examples, pairs, 2]`.
        """
        layer = self.fitted_layer(layer)
        chunks = self._activations(model, tokenizer, statements, [layer], batch_size)
        return torch.cat([self._method.project(self._readouts[layer], x[layer]) for x in chunks]).float()

    def _assess(
        self,
        model: Model,
        tokenizer: Tokenizer,
        statements: Iterable[Statement],
        layer: int | None,
        batch_size: int | None,
    ) -> Assessment:
        layer, familiarity = self.fitted_layer(layer), self._familiarity
        log_odds, unfamiliar = [], []
        for x in self._activations(model, tokenizer, statements, sorted({layer, self.layer}), batch_size):
            log_odds.append(self._method.log_odds(self._readouts[layer], x[layer]))
            if familiarity is None or not len(x[layer]):
                unfamiliar.append(torch.zeros(len(x[layer]), dtype=torch.bool))
            else:
                unfamiliar.append(self._method.unfamiliar(familiarity, x[self.layer]))
        odds, flags = torch.cat(log_odds), torch.cat(unfamiliar)
        return Assessment(torch.where(flags, in_doubt(odds), odds).sigmoid().float(), flags)

    def _activations(
        self,
        model: Model,
        tokenizer: Tokenizer,
        statements: Iterable[Statement],
        layers: Sequence[int],
        batch_size: int | None,
    ) -> Iterator[dict[int, Tensor]]:
        """Each layer's [examples, texts, hidden], a chunk of examples at a time. There is at least one chunk."""
        examples, method = check_statements(statements), self._method
        if examples and not method.templates and isinstance(examples[0], str):
            raise ValueError("This probe was fitted on clusters, so it scores lists of (negative, positive) texts.")
        runner, tokenizer = self.runner(model, batch_size), text_tokenizer(tokenizer, self.stored.chat_template_kwargs)
        check_readable(method, tokenizer, runner.layout)
        if not examples:
            texts = max(method.activations_per_score, 2 * len(method.templates), 2)
            yield dict.fromkeys(layers, torch.zeros(0, texts, runner.layout.width))
        for chunk in capture(runner, method.encode(tokenizer, examples, runner.layout), layers, "last"):
            yield dict(zip(layers, chunk.cpu().unbind(dim=2), strict=True))

    def _scorer_size(self, width: int) -> int:
        return width * self._method.activations_per_score

    def _own_tensors(self) -> dict[str, Tensor]:
        if self._familiarity is None:
            return {}
        return {f"familiarity.{name}": getattr(self._familiarity, name) for name in _FAMILIARITY}

    def _take_tensors(self, tensors: Mapping[str, Tensor]) -> bool:
        if (limit := self.stored.familiarity_limit) is None:
            return not tensors
        centre, spread, axes = (tensors.get(f"familiarity.{name}", Tensor()) for name in _FAMILIARITY)
        self._familiarity = Familiarity(centre, spread, axes, limit)
        return len(tensors) == len(_FAMILIARITY) and self._familiarity.has_width(self.stored.signature.hidden_size)
