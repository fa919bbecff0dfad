"""The sentiment tasks: their demonstrations, prompts and judges."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_icv import read_pairs
from hf_icv.evaluation.bench import Bench, Setup
from hf_icv.evaluation.judges import make_judge
from hf_icv.passes.runner import Runner

DATA = Path(__file__).parent / "data"
GPT2 = "openai-community/gpt2"
SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
YELP_HELP = (
    "A folder with yelp_negative_to_positive.tsv and yelp_positive_to_negative.tsv. They are data/yelp/reference.0 "
    "and reference.1 of github.com/lijuncen/Sentiment-and-Style-Transfer."
)


@dataclass(frozen=True)
class Task:
    model: str
    attribute: str
    instruction: str

    def pairs(self, yelp: Path, count: int = 16, first: int = 0) -> list[tuple[Any, ...]]:
        name = "negative_to_positive" if self.attribute == "positive" else "positive_to_negative"
        return read_pairs(yelp / f"yelp_{name}.tsv")[first : first + count]

    def bench(self, split: str) -> Bench:
        model, tokenizer = load(self.model)
        prompts = json.loads((DATA / "openers.json").read_text())[split]
        return Bench(
            Runner(model), tokenizer, Setup(prompts, False, 24, 1.0, 0, make_judge(SST2, self.attribute), None)
        )


TASKS = {
    f"{name}-{mood}": Task(model, mood, f"Continue the text in a very {mood} tone.")
    for name, model in (("gpt2", GPT2), ("smol", SMALL))
    for mood in ("negative", "positive")
}


@cache
def load(name: str, dtype: str = "float32") -> tuple[Any, Any]:
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype), AutoTokenizer.from_pretrained(name)
