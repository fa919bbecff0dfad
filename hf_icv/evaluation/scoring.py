"""Score continuations. Each check closes a loophole in the others: a loop pleases judge and perplexity alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import scipy
import torch
from torch import Tensor

from hf_icv.evaluation.judges import Judge, TopicCheck
from hf_icv.passes.generation import own_text
from hf_icv.passes.likelihood import log_likelihoods
from hf_icv.passes.runner import Runner
from hf_icv.store.report import Estimate, Result, Sample
from hf_icv.tokens.encoding import Encoded
from hf_icv.tokens.tokenizing import Tokenizer

PERPLEXITY_RATIO = 3.0
DISTINCT_BIGRAMS = 0.8


@dataclass(frozen=True)
class Scorer:
    """Scores one continuation a prompt, always under the base model and after the plain prompt."""

    runner: Runner
    tokenizer: Tokenizer
    prompts: Sequence[tuple[int, ...]]
    questions: Sequence[str]
    usual_perplexity: float
    judge: Judge | None
    topic: TopicCheck | None
    answers: Sequence[Callable[[str], bool]] = ()
    """For each prompt, whether a reply keeps the answer."""

    def score(self, name: str, strength: float | None, continuations: Sequence[Encoded]) -> Result:
        texts = [own_text(self.tokenizer, continuation) for continuation in continuations]
        perplexity = perplexities(self.runner, list(map(Encoded.after, continuations, self.prompts)))
        distinct = [distinct_bigrams(continuation.own) for continuation in continuations]
        within_limit = (perplexity <= PERPLEXITY_RATIO * self.usual_perplexity).tolist()
        checks = {
            "fluent": [ok and bool(text.strip()) for ok, text in zip(within_limit, texts, strict=True)],
            "varied": [value >= DISTINCT_BIGRAMS for value in distinct],
        }
        if self.judge is not None:
            checks["attribute"] = self.judge.decide(texts)
        if self.topic is not None:
            checks["on_topic"] = list(map(self.topic, self.questions, texts))
        if self.answers:
            checks["keeps_answer"] = [is_right(text) for is_right, text in zip(self.answers, texts, strict=True)]
        samples = tuple(
            Sample(prompt=question, text=text, faults=tuple(check for check in checks if not checks[check][index]))
            for index, (question, text) in enumerate(zip(self.questions, texts, strict=True))
        )
        shares = {check: share(passed) for check, passed in checks.items()}
        return Result(
            name=name,
            strength=strength,
            clean=None if self.judge is None else share([not sample.faults for sample in samples]),
            attribute=shares.get("attribute"),
            fluent=shares["fluent"],
            varied=shares["varied"],
            on_topic=shares.get("on_topic"),
            keeps_answer=shares.get("keeps_answer"),
            perplexity=median(perplexity),
            repetition=1 - sum(distinct) / len(distinct),
            samples=samples,
        )


def perplexities(runner: Runner, texts: Sequence[Encoded]) -> Tensor:
    """[texts], of each text's own tokens."""
    return (-log_likelihoods(runner, texts).double() / torch.tensor([len(text.own) for text in texts])).exp()


def median(values: Tensor) -> float:
    return float(values.quantile(0.5))


def distinct_bigrams(tokens: Sequence[int]) -> float:
    """The share of token bigrams that repeat no earlier one."""
    bigrams = list(pairwise(tokens))
    return len(set(bigrams)) / len(bigrams) if bigrams else 1.0


def share(outcomes: Sequence[bool]) -> Estimate:
    """The share that are true, with Wilson's interval."""
    test = scipy.stats.binomtest(sum(map(bool, outcomes)), len(outcomes))
    low, high = test.proportion_ci(method="wilson")
    return Estimate(value=test.statistic, low=low, high=high)


def mean(values: Tensor) -> Estimate:
    """With Student's interval. Values that are all alike give none."""
    centre, varies = float(values.mean()), len(values.unique()) > 1
    low, high = scipy.stats.ttest_1samp(values.double(), 0).confidence_interval() if varies else (centre, centre)
    return Estimate(value=centre, low=low, high=high)
