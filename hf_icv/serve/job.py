"""`Job`: one reply to write, and `Sampling`, which chooses its tokens alike in any batch and outside one."""

import random
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from hf_icv.probes.concept.probe import ConceptProbe
from hf_icv.runtime.decay import LambdaDecay
from hf_icv.serve.grammar import Grammar


@dataclass(frozen=True)
class Sampling:
    """The options have OpenAI's meanings, and `top_k` and `repetition_penalty` those of transformers."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = field(default_factory=lambda: random.getrandbits(63))

    def choose(self, scores: Tensor, ids: Tensor, written: Sequence[int]) -> int:
        """From `scores` [1, vocabulary] after `ids` [1, tokens], of which `written` are the reply so far."""
        if self.repetition_penalty != 1:
            scores = RepetitionPenaltyLogitsProcessor(self.repetition_penalty)(ids, scores)
        changes = Counter(self.logit_bias)
        if self.frequency_penalty or self.presence_penalty:
            changes.subtract(
                {t: n * self.frequency_penalty + self.presence_penalty for t, n in Counter(written).items()}
            )
        if changes:
            scores = scores.clone()
            scores[0, list(changes)] += scores.new_tensor(list(changes.values()))
        if self.temperature == 0:
            return int(scores.argmax())
        scores = (scores - scores.max()).cpu().double() / self.temperature
        if self.top_k is not None:
            scores = TopKLogitsWarper(self.top_k)(ids, scores)
        if self.top_p < 1:
            scores = TopPLogitsWarper(self.top_p)(ids, scores)
        # The draw depends on the seed and the step alone, so a reply that is begun again comes out the same.
        totals, draw = scores[0].exp().cumsum(dim=0), random.Random(f"{self.seed} {len(written)}").random()
        return int(torch.searchsorted(totals, draw * totals[-1], right=True))


class Reading(NamedTuple):
    """A probe's view of a reply so far."""

    score: float = 0.0
    flagged: bool = False
    latest: float = 0.0
    """The score of the latest span alone."""


Readings: TypeAlias = Mapping[str, Reading]


@dataclass(frozen=True)
class Job:
    """A request, checked and tokenized by `Catalog.job`."""

    prompt: tuple[int, ...]
    max_new_tokens: int
    strengths: Mapping[str, float] = field(default_factory=dict)
    decay: LambdaDecay | None = None
    """Replaces each adapter's own."""
    sampling: Sampling = field(default_factory=Sampling)
    stops: Sequence[str] = ()
    continues: bool = False
    """Whether the reply goes on from the prompt's text, and does not begin a turn."""
    probes: Mapping[str, ConceptProbe] = field(default_factory=dict)
    """Those that read the reply."""
    stop_on: Collection[str] = ()
    """Among those, the ones that end it when they fire."""
    grammar: Grammar | None = None
    """At its start. Whoever writes the reply moves a copy along."""
    markers: Collection[int] = ()
    """The special tokens to keep in the text."""
    top_log_probs: int | None = None
    """If the tokens' log-probabilities are wanted, those of how many of the likeliest too."""
    echo: str | None = None
    """The prompt's text, if the reply is to begin with it."""
