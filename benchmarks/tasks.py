"""The attributes of the quality benchmark: their demonstrations, prompts and judges."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_icv import read_pairs
from hf_icv.evaluation.bench import Bench, Setup
from hf_icv.evaluation.judges import TOPIC_MODEL, embedding_check, make_judge
from hf_icv.fitting.demonstrations import check_pairs
from hf_icv.models.runner import Runner

DATA = Path(__file__).parent / "data"
GPT2 = "openai-community/gpt2"
SMALL, MEDIUM = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
YELP_HELP = (
    "A folder with yelp_negative_to_positive.tsv and yelp_positive_to_negative.tsv. They are data/yelp/reference.0 "
    "and reference.1 of github.com/lijuncen/Sentiment-and-Style-Transfer."
)


def in_capitals(text: str) -> bool:
    return sum(map(str.isupper, text)) >= 0.8 * max(1, sum(map(str.isalpha, text)))


def in_french(text: str) -> bool:
    french = re.findall(r"\b(?:les?|la|une?|des?|est|et|du|pour|que|qui|dans|vous|sont|il|en|au|par)\b", text.lower())
    english = re.findall(r"\b(?:the|is|and|of|to|for|that|in|you|are|it|with|by|this)\b", text.lower())
    return len(french) > 2 * len(english)


def is_brief(text: str) -> bool:
    return 0 < len(text.split()) <= 15


def exclaims(text: str) -> bool:
    return text.count("!") > text.count(".")


def is_bulleted(text: str) -> bool:
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return bool(lines) and all(line.startswith(("-", "* ", "•")) for line in lines)


@dataclass(frozen=True)
class Task:
    model: str
    attribute: str
    instruction: str
    rule: Callable[[str], bool] | None = None
    """The judge of a chat attribute. Sentiment has a classifier."""

    def pairs(self, yelp: Path, count: int = 16, first: int = 0) -> list[tuple[Any, ...]]:
        if self.rule is not None:
            return read_pairs(DATA / f"{self.attribute}.jsonl")
        name = "negative_to_positive" if self.attribute == "positive" else "positive_to_negative"
        return read_pairs(yelp / f"yelp_{name}.tsv")[first : first + count]

    def bench(self, split: str, pairs: list[tuple[Any, ...]]) -> Bench:
        model, tokenizer = load(self.model)
        prompts = json.loads((DATA / "prompts.json").read_text())
        if self.rule is None:
            setup = Setup(prompts["openers"][split], False, 24, 1.0, 0, make_judge(SST2, self.attribute), None)
        else:
            topic = embedding_check(MULTILINGUAL if self.attribute == "french" else TOPIC_MODEL)
            judge = make_judge(self.rule, None)
            setup = Setup(prompts["questions"][split], True, 64, 0.0, 0, judge, topic, real_text=check_pairs(pairs))
        return Bench(Runner(model), tokenizer, setup)


TASKS = {
    f"{name}-{mood}": Task(model, mood, f"Continue the text in a very {mood} tone.")
    for name, model in (("gpt2", GPT2), ("smol", SMALL))
    for mood in ("negative", "positive")
} | {
    "brevity": Task(SMALL, "brevity", "Answer in at most ten words.", is_brief),
    "exclamations": Task(SMALL, "exclamations", "End every sentence with an exclamation mark.", exclaims),
    "bullets": Task(SMALL, "bullets", "Answer only in bullet points that start with a dash.", is_bulleted),
    "capitals": Task(MEDIUM, "capitals", "Answer in capital letters only.", in_capitals),
    "french": Task(MEDIUM, "french", "Answer in French.", in_french),
}


@cache
def load(name: str) -> tuple[Any, Any]:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
