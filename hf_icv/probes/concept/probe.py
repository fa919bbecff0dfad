"""`ConceptProbe`: find a property in texts and chats, token by token."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from hf_icv.backbone.core import Model
from hf_icv.maths.vincs import check_labels
from hf_icv.probes.base import BaseProbe, StoredProbe
from hf_icv.probes.concept.detection import Detection, Share
from hf_icv.probes.concept.detector import (
    Detector,
    Discount,
    Gate,
    Span,
    StoredGate,
    check_texts,
    encode_texts,
    split_into_pieces,
)
from hf_icv.probes.concept.turns import TemplateTokens, Turns, check_turns, locate
from hf_icv.probes.readout import Readout
from hf_icv.records import Count, Name, optional
from hf_icv.text.highlight import TokenScores
from hf_icv.tokens.chat import text_tokenizer
from hf_icv.tokens.prompts import Prompt
from hf_icv.tokens.tokenizing import Tokenizer


class StoredConcept(StoredProbe):
    """A concept probe's `config.json`."""

    kind: Literal["concept"] = "concept"
    name: Name
    lead: Count | None
    """The token that is put before each text."""
    template: TemplateTokens | None = optional()
    span: Span = optional(1)
    """The most tokens that are pooled."""
    discount: Discount = optional(0.0)
    threshold: Share
    false_alarms: Share | None = optional()
    """The rate that the threshold was set for."""
    found: Share | None = optional()
    """Of the texts with the concept, those that reached it under a fit without them."""
    detection: Detection | None = optional()


class ConceptProbe(BaseProbe[StoredConcept]):
    """A detector of a yes-or-no property. Get one from `fit_concept_probe` or `ConceptProbe.from_pretrained`."""

    record, noun, card_template = StoredConcept, "concept probe", "concept.md"

    def __init__(
        self, stored: StoredConcept, readouts: Mapping[int, Readout], queries: Mapping[int, Tensor] | None = None
    ) -> None:
        super().__init__(stored, readouts)
        self._queries = dict(queries or {})

    def __repr__(self) -> str:
        area = self.validation.layers[self.layer].auroc
        return f"ConceptProbe(name={self.name!r}, layer={self.layer}, validation_auroc={area:.3f})"

    @property
    def name(self) -> str:
        """What it detects."""
        return self.stored.name

    @property
    def threshold(self) -> float:
        """The lowest score, at the chosen block, at which a text counts as having the concept."""
        return self.stored.threshold

    @property
    def detection(self) -> Detection | None:
        """What it finds among the texts that it was given, each scored by a fit without it."""
        return self.stored.detection

    def score(
        self,
        model: Model,
        tokenizer: Tokenizer,
        texts: Iterable[Prompt],
        *,
        turns: Turns = None,
        layer: int | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """The probability that each text or chat has the concept, which is that of its highest span of tokens.

        Args:
            turns: The turns of a chat to score: `"last"`, a role, or a list of roles. By default, all are scored but
                the system's and the developer's.
        """
        runner, tokenizer = self.runner(model, batch_size), text_tokenizer(tokenizer, self.stored.chat_template_kwargs)
        encoded = encode_texts(tokenizer, check_texts(texts), runner.layout, check_turns(turns))
        return self.detector(layer).peaks(runner, encoded)

    def score_tokens(
        self, model: Model, tokenizer: Tokenizer, text: Prompt, *, turns: Turns = None, layer: int | None = None
    ) -> TokenScores:
        """Score each token, as a list of `(piece, probability)`. A notebook or `rich.print` shows it in colour.

        The pieces join up to the text, or to the chat as its template renders it. A piece that is not scored has 0.
        The token that adds most to a span has that span's probability, and the others have less.
        """
        runner, tokenizer = self.runner(model, None), text_tokenizer(tokenizer, self.stored.chat_template_kwargs)
        if not tokenizer.is_fast:
            raise ValueError(f"{type(tokenizer).__name__} does not tell where its tokens lie in a text. Use score.")
        encoded = encode_texts(tokenizer, check_texts([text]), runner.layout, turns := check_turns(turns))
        scores = dict(zip(encoded[0].places, self.detector(layer).tokens(runner, encoded[0]), strict=True))
        pieces = split_into_pieces(*locate(tokenizer, text, turns)[1:])
        return TokenScores((piece, max(scores.get(place, 0.0) for place in places)) for piece, places in pieces)

    def evaluate(
        self,
        model: Model,
        tokenizer: Tokenizer,
        texts: Iterable[Prompt],
        labels: Iterable[object],
        *,
        turns: Turns = None,
        batch_size: int | None = None,
    ) -> Detection:
        """Measure how much it finds among your own labelled texts, at its threshold and at several rates of alarms."""
        known = check_labels(labels, len(texts := check_texts(texts)))
        return Detection.of(
            self.score(model, tokenizer, texts, turns=turns, batch_size=batch_size), known, self.threshold
        )

    def flags(self, score: float) -> bool:
        """Whether a score reaches the threshold. Like a comparison of tensors, it rounds both to float32."""
        return bool(np.float32(score) >= np.float32(self.threshold))

    def as_gate(self, threshold: float | None, *, live: bool = False) -> Gate:
        """What an adapter needs to score prompts at the chosen block."""
        threshold = self.threshold if threshold is None else threshold
        if isinstance(threshold, bool) or not isinstance(threshold, Real | Tensor) or not 0 <= float(threshold) <= 1:
            raise ValueError(f"threshold is a probability from 0 to 1, such as 0.5, not {threshold!r}.")
        found = self.detector()
        stored = StoredGate(
            name=self.name,
            threshold=float(threshold),
            layer=found.layer,
            intercept=found.intercept,
            lead=found.lead,
            template=self.stored.template,
            span=found.span,
            discount=found.discount,
            live=live,
        )
        return Gate(stored, {name: getattr(found, name) for name in stored.tensor_names})

    def detector(self, layer: int | None = None) -> Detector:
        readout = self._readouts[layer := self.fitted_layer(layer)]
        scorer, query = readout.scorer * readout.slope, self._queries.get(layer, torch.zeros_like(readout.scorer))
        return Detector(
            layer, scorer, query, readout.intercept, self.stored.lead, self.stored.span, self.stored.discount
        )

    def _own_tensors(self) -> dict[str, Tensor]:
        return {f"queries.{layer}": query.clone() for layer, query in self._queries.items()}

    def _take_tensors(self, tensors: Mapping[str, Tensor]) -> bool:
        layers = self._readouts if self.stored.span > 1 else {}  # a span of one token needs no attention
        self._queries = {layer: tensors.get(f"queries.{layer}", Tensor()) for layer in layers}
        width = self.stored.signature.hidden_size
        return len(tensors) == len(layers) and all(query.shape == (width,) for query in self._queries.values())
