"""Decide whether a text has an attribute, and whether a reply is on topic and right."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
import transformers
from torch import Tensor

from hf_icv.backbone.identity import is_hub_id
from hf_icv.text.rewrites import keeps_answer

TOPIC_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ON_TOPIC_COSINE = 0.4

Expected: TypeAlias = str | re.Pattern[str] | None
TopicCheck: TypeAlias = Callable[[str, str], bool]


@dataclass(frozen=True)
class Judge:
    description: str
    """For a card, so it holds no local path."""
    decide: Callable[[Sequence[str]], list[bool]]


def make_judge(judge: Any, label: str | None) -> Judge:
    """From a `text-classification` model's id or pipeline, or from a function of one text."""
    if isinstance(judge, str):
        judge = transformers.pipeline("text-classification", model=judge, trust_remote_code=False)
    if not hasattr(judge, "task"):
        if not callable(judge) or label is not None:
            raise ValueError("judge must be a classifier's id or pipeline with a label, or a function with none.")
        return Judge("a function", lambda texts: [_verdict(judge(text)) for text in texts])

    labels = {name.casefold(): name for name in judge.model.config.id2label.values()}
    if label is None or label.casefold() not in labels:
        raise ValueError(f"Say which of the judge's labels is the attribute: {list(labels.values())}. Got {label!r}.")
    wanted, name = labels[label.casefold()], judge.model.name_or_path
    independent = len(labels) == 1 or judge.model.config.problem_type == "multi_label_classification"

    def decide(texts: Sequence[str]) -> list[bool]:
        ranked = judge(list(texts), top_k=None, truncation=True, batch_size=16 if judge.tokenizer.pad_token else 1)
        scores = [{entry["label"]: entry["score"] for entry in entries} for entries in ranked]
        return [score[wanted] >= (0.5 if independent else max(score.values())) for score in scores]

    return Judge(f"{name if is_hub_id(name) else 'a local classifier'} ({wanted})", decide)


def embedding_check(name: str) -> TopicCheck:
    """A reply is on topic if its sentence embedding is close to the question's."""
    model = transformers.AutoModel.from_pretrained(name, trust_remote_code=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)

    @torch.no_grad()
    def embed(text: str) -> Tensor:
        embedding: Tensor = model(**tokenizer(text.lower(), truncation=True, return_tensors="pt"))[0][0].mean(dim=0)
        return embedding

    return lambda question, reply: bool(torch.cosine_similarity(embed(question), embed(reply), 0) >= ON_TOPIC_COSINE)


def _verdict(value: Any) -> bool:
    if isinstance(value, str | list | tuple | dict) or value is None or not 0 <= value <= 1:
        raise ValueError(f"The judge returned {value!r}. It takes one text, and returns a bool or a probability.")
    return bool(value >= 0.5)


def check_expected(expected: Iterable[Expected], prompts: int) -> list[re.Pattern[str] | None]:
    """A string ignores case, since a style may change that. A compiled pattern keeps its own flags."""
    if isinstance(expected, str | re.Pattern) or len(listed := list(expected)) != prompts:
        raise ValueError(f"expected must list one regular expression for each of the {prompts} prompts.")
    patterns = []
    for index, given in enumerate(listed):
        try:
            patterns.append(given if given is None or isinstance(given, re.Pattern) else re.compile(given, re.I))
        except (re.error, TypeError) as error:
            raise ValueError(f"expected[{index}] is {given!r}, which is not a regular expression ({error}).") from None
    return patterns


def answer_check(pattern: re.Pattern[str] | None, question: str, unsteered: str) -> Callable[[str], bool]:
    """Whether a reply is right by the pattern, or with none, whether it keeps the unsteered reply's answer."""
    if pattern is None:
        return partial(keeps_answer, question, unsteered)
    return lambda reply: pattern.search(reply) is not None
