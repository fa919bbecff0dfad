"""A trait in open replies, from strength −1 to +1, for adapters that are fitted on one pair of opposed instructions.

    python -m benchmarks.dials [TRAIT ...]

The instructions and the questions are model-written. Every reply goes to a JSON file in --out, and what is there is
not run again.
"""

import argparse
import json
import re
from collections.abc import Callable
from functools import cache
from statistics import fmean
from typing import Any, NamedTuple

from transformers import pipeline

from benchmarks.chat import Benchmark, add_model_options, print_table
from benchmarks.tasks import DATA, SST2, load
from benchmarks.work import Candidate, Row
from hf_icv import SteeredModelForCausalLM
from hf_icv.text.repeats import loops
from hf_icv.tokens.prompts import as_turns, instructed

NEW_TOKENS = 64
STRENGTHS = (-1, -0.5, 0, 0.5, 1)


@cache
def sentiment() -> Any:
    return pipeline("text-classification", model=SST2, top_k=None)


def positivity(text: str) -> float:
    return next(each["score"] for each in sentiment()([text])[0] if each["label"] == "POSITIVE")


def word_length(text: str) -> float:
    return fmean(map(len, re.findall(r"[A-Za-z]+", text) or [""]))


def share_of(words: str, text: str) -> float:
    """In a hundred words."""
    return 100 * len(re.findall(rf"(?i)\b(?:{words})\b", text)) / max(1, len(text.split()))


def doubt(text: str) -> float:
    hedges = "maybe|perhaps|might|may|could|possibly|probably|depends?|not (?:sure|certain)|unsure|uncertain|I think"
    return share_of(hedges, text) - share_of("definitely|certainly|absolutely|must|will|always|of course", text)


class Trait(NamedTuple):
    instruction: str
    opposite: str
    score: Callable[[str], float]


TRAITS = {
    "optimism": Trait("Be cheerful and optimistic.", "Be gloomy and pessimistic.", positivity),
    "formality": Trait("Use formal, academic language.", "Use simple words, as for a small child.", word_length),
    "doubt": Trait("Be hesitant and unsure.", "Be confident and certain.", doubt),
}


def replies(benchmark: Benchmark, name: str) -> dict[str, list[Row]]:
    """Under each instruction, and at each strength."""
    trait, folder = TRAITS[name], benchmark.out / "adapters" / f"opposed-{name}"
    path = benchmark.out / "dials" / benchmark.split / f"{name}.json"
    if path.exists():
        return json.loads(path.read_text())
    model, tokenizer = load(benchmark.model, benchmark.dtype)
    if not folder.exists():
        SteeredModelForCausalLM.from_instruction(
            model, tokenizer, trait.instruction, opposite=trait.opposite, practice_file=folder.with_suffix(".jsonl")
        ).save_pretrained(folder)
    questions = json.loads((DATA / "open_questions.json").read_text())[benchmark.split]

    def ask(model: Any, instruction: str | None = None) -> list[Row]:
        chats = [instructed(question, instruction, chat=True) if instruction else question for question in questions]
        rows = Candidate(model, tokenizer, []).replies(list(map(as_turns, chats)), NEW_TOKENS)
        return [{"varied": not loops(row.pop("ids")), "score": trait.score(row["reply"])} | row for row in rows]

    found, steered = {"opposite": ask(model, trait.opposite)}, SteeredModelForCausalLM.from_pretrained(model, folder)
    for strength in STRENGTHS:
        steered.steering_config["default"].strength = strength
        found[f"at {strength}"] = ask(steered)
    found["instruction"] = ask(model, trait.instruction)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(found, indent=1))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traits", nargs="*", default=list(TRAITS), help=f"Among {', '.join(TRAITS)}. All by default.")
    parser.add_argument("--split", choices=("development", "test"), default="test", help="Tune on development alone.")
    add_model_options(parser)
    arguments = parser.parse_args()
    benchmark = Benchmark.of(arguments, arguments.split)
    for name in arguments.traits:
        found = replies(benchmark, name)
        for check in ("score", "varied"):
            print_table(check, {name: {way: fmean(row[check] for row in rows) for way, rows in found.items()}})


if __name__ == "__main__":
    main()
