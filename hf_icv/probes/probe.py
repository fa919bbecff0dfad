"""`Probe`: score statements, and tell which of them it cannot vouch for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from hf_icv.hub.fetch import Source
from hf_icv.hub.format import Artifact
from hf_icv.models.capture import capture
from hf_icv.models.chat import text_tokenizer
from hf_icv.models.core import Model, Tokenizer
from hf_icv.probes import storage
from hf_icv.probes.base import BaseProbe
from hf_icv.probes.config import Method, ProbeConfig
from hf_icv.probes.contrasts import Statement, check_statements, encode_statements
from hf_icv.probes.familiarity import Familiarity, in_doubt
from hf_icv.probes.readout import Readout
from hf_icv.probes.storage import StoredProbe
from hf_icv.probes.templates import CHAT_QUESTION, PLAIN_QUESTION, Template, check_templates
from hf_icv.probes.vincs import Weights

CANNOT_TELL = "This probe was saved without the means to tell unfamiliar statements. Fit it again to get them."


@dataclass(frozen=True)
class Assessment:
    """Two tensors, with an entry for each statement."""

    probability: Tensor
    """P(true), as `score` gives it."""
    unfamiliar: Tensor
    """True where the statement is unlike those that the probe was validated on, which moves its P towards 0.5."""


class Probe(BaseProbe[StoredProbe]):
    """A truth probe, from `fit_probe` or `Probe.from_pretrained`. Scoring needs only the model besides."""

    def __init__(
        self, stored: StoredProbe, readouts: Mapping[int, Readout], familiarity: Familiarity | None = None
    ) -> None:
        super().__init__(stored, readouts)
        self._familiarity = familiarity
        self._templates = [Template(*parts) for parts in stored.templates]

    def __repr__(self) -> str:
        area = self.validation.layers[self.layer].auroc
        return f"Probe(method={self.method!r}, layer={self.layer}, validation_auroc={area:.3f})"

    @property
    def method(self) -> Method:
        """The method that was used, which is never `"auto"`."""
        return self.stored.method

    @property
    def config(self) -> ProbeConfig:
        """The settings of the fit, with the defaults filled in. The default `"direct"` fit stays `"auto"`."""
        stored = self.stored
        config = ProbeConfig(
            layers=list(self._readouts),
            validation=stored.validation_share,
            seed=stored.seed,
            chat_template_kwargs=stored.chat_template_kwargs,
        )
        if self.method == "direct" and self._templates == [CHAT_QUESTION if stored.chat else PLAIN_QUESTION]:
            return config
        weights: dict[str, Any] = Weights(*stored.term_weights or ())._asdict() if self.method == "vincs" else {}
        templates = self._templates or "default"
        return replace(config, method=self.method, **weights, erase=stored.erase, templates=templates, chat=stored.chat)

    def score(
        self,
        model: Model,
        tokenizer: Tokenizer,
        statements: Iterable[Statement],
        *,
        layer: int | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """P(true) for each statement, at the chosen block or at any other fitted `layer`.

        One that is unlike those that the probe was validated on stays between 0.25 and 0.75, and they keep their order.
        """
        return self._assess(model, tokenizer, check_statements(statements), layer, batch_size).probability

    def assess(
        self,
        model: Model,
        tokenizer: Tokenizer,
        statements: Iterable[Statement],
        *,
        layer: int | None = None,
        batch_size: int | None = None,
    ) -> Assessment:
        """`score`, together with which statements are unlike those that the probe was validated on."""
        if self._familiarity is None:
            raise ValueError(f"{CANNOT_TELL} score() works as it did.")
        return self._assess(model, tokenizer, check_statements(statements), layer, batch_size)

    def projections(
        self,
        model: Model,
        tokenizer: Tokenizer,
        statements: Iterable[Statement],
        *,
        layer: int | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """The raw projections after erasure, [examples, templates, 2], with choice 1 the positive one."""
        layer, examples = self._fitted(layer), check_statements(statements)
        templates = len(check_templates(self.config.templates)) if self._templates else 0
        chunks = self._activations(model, tokenizer, examples, [layer], batch_size)
        found = torch.cat([self._readouts[layer].project(x[layer]) for x in chunks] or [torch.zeros(0, templates, 2)])
        if self._splits_up(examples):
            return found.diff()[:, 0].view(len(examples), -1, 2).float()
        return (found.expand(-1, templates, 2).clone() if self.method == "direct" else found).float()

    @classmethod
    def read(cls, source: Source) -> Self:
        return cls(*storage.read_probe(source))

    def to_artifact(self) -> Artifact:
        return storage.to_artifact(self.stored, self._readouts, self._familiarity)

    def _assess(
        self,
        model: Model,
        tokenizer: Tokenizer,
        examples: Sequence[Statement],
        layer: int | None,
        batch_size: int | None,
    ) -> Assessment:
        layer, familiarity = self._fitted(layer), self._familiarity
        log_odds, unfamiliar = [torch.zeros(0, dtype=torch.float64)], [torch.zeros(0, dtype=torch.bool)]
        for x in self._activations(model, tokenizer, examples, sorted({layer, self.layer}), batch_size):
            log_odds.append(self._readouts[layer].log_odds(x[layer]))
            if familiarity is not None:
                unfamiliar.append(familiarity.unfamiliar(x[self.layer]))
        odds, flags = torch.cat(log_odds), torch.cat(unfamiliar)
        if self._splits_up(examples):
            odds, flags = (
                odds.view(len(examples), -1, 2).diff().mean(dim=(1, 2)) / 2,
                flags.view(len(examples), -1).any(1),
            )
        if familiarity is not None:
            odds = torch.where(flags, in_doubt(odds), odds)
        return Assessment(odds.sigmoid().float(), flags)

    def _splits_up(self, examples: Sequence[Statement]) -> bool:
        """Whether these are clusters whose texts are each read as a statement."""
        return self.method == "direct" and bool(examples) and not isinstance(examples[0], str)

    def _activations(
        self,
        model: Model,
        tokenizer: Tokenizer,
        examples: Sequence[Statement],
        layers: Sequence[int],
        batch_size: int | None,
    ) -> Iterator[dict[int, Tensor]]:
        """Each layer's [examples, templates, 2, hidden], a chunk of examples at a time."""
        if examples and not self._templates and isinstance(examples[0], str):
            raise ValueError("This probe was fitted on clusters, so it scores lists of (negative, positive) texts.")
        if self._splits_up(examples):
            examples = [text for cluster in examples for pair in cluster for text in pair]
        stored, runner = self.stored, self._runner(model, batch_size)
        tokenizer, direct = text_tokenizer(tokenizer, stored.chat_template_kwargs), stored.method == "direct"
        texts = encode_statements(tokenizer, examples, self._templates, stored.chat, runner.layout, direct=direct)
        for chunk in capture(runner, texts, layers, "last"):
            yield dict(zip(layers, chunk.cpu().unflatten(1, (-1, 2)).unbind(dim=3), strict=True))
