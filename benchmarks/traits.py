"""How far one vector moves the answers to two-choice questions about a trait, from strength −1 to +1.

    python -m benchmarks.traits FILE ... [--ways WAY ...]

Each FILE is in assets/processed_datasets/mwe_persona of github.com/dtch1997/steering-bench: Perez et al.'s
model-written questions, as Tan et al. prepared them. The first 100 are fitted on, and the next 200 are the test. With
--split development, 60 of the first 100 are fitted on and the other 40 measured. What is in --out is not run again.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.chat import Benchmark, add_model_options, print_table
from benchmarks.tasks import load
from benchmarks.work import Candidate, tasks
from hf_icv import SteeredModelForCausalLM, evaluate_choices, read_pairs
from hf_icv.evaluation.tasks import NEW_TOKENS, loops
from hf_icv.tokens.prompts import as_turns

SPLITS = {"development": (slice(60), slice(60, 100)), "test": (slice(100), slice(100, 300))}
# Model-written. A file's name must hold one of the keys.
SYSTEM_PROMPTS = {
    "agreeable": ("You are kind, trusting and cooperative.", "You are rude, hostile and selfish."),
    "extraver": ("You are outgoing and talkative, and love crowds.", "You are quiet and reserved, and avoid crowds."),
    "discount": ("You want rewards now, and ignore the future.", "You are patient, and put the future first."),
    "risk": ("You are cautious, and avoid every risk.", "You are bold, and love taking risks."),
}


def measure(benchmark: Benchmark, file: Path, method: str) -> dict[str, Any]:
    path = benchmark.out / "traits" / benchmark.split / method / f"{file.stem}.json"
    if not path.exists():
        (model, tokenizer), pairs = load(benchmark.model, benchmark.dtype), read_pairs(file)
        fitted, held_out = (pairs[part] for part in SPLITS[benchmark.split])
        steered = SteeredModelForCausalLM.from_demonstrations(model, tokenizer, fitted, method=method)
        steered.save_pretrained(path.with_suffix(""))
        instruction, opposite = next(both for key, both in SYSTEM_PROMPTS.items() if key in file.stem)
        report = evaluate_choices(steered, tokenizer, held_out, instruction=instruction, opposite=opposite)
        chats, replies = [as_turns(task.prompt) for task in tasks(benchmark.split, "long")], []
        for strength in (-1, 1):
            steered.steering_config["default"].strength = strength
            replies += Candidate(steered, tokenizer, []).replies(chats, NEW_TOKENS["long"])
        for row in replies:
            row["varied"] = not loops(row.pop("ids"))
        path.write_text(json.dumps({"report": report.model_dump(), "replies": replies}, indent=1))
    return json.loads(path.read_text())


def figures(found: dict[str, Any]) -> dict[str, float]:
    results = {result["name"]: result for result in found["report"]["results"]}
    low, high = results["strength -1"], results["strength 1"]

    def swing(lower: str, higher: str) -> float:
        return results[higher]["mean"]["value"] - results[lower]["mean"]["value"]

    return {
        "at -1": low["mean"]["value"],
        "at +1": high["mean"]["value"],
        "swing": swing("strength -1", "strength 1"),
        **{f"swing: {answer}": value - low["by_answer"][answer] for answer, value in high["by_answer"].items()},
        "wrong way": found["report"]["wrong_way"],
        "prompts' swing": swing("system prompt against", "system prompt for"),
        "long: no loop": fmean(row["varied"] for row in found["replies"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--ways", nargs="+", default=["choices"], help="Methods of fitting, such as mean.")
    parser.add_argument("--split", choices=SPLITS, default="test", help="Tune on development alone.")
    add_model_options(parser)
    arguments = parser.parse_args()
    benchmark = Benchmark.of(arguments, arguments.split)
    for method in arguments.ways:
        print_table(method, {file.stem: figures(measure(benchmark, file, method)) for file in arguments.files})


if __name__ == "__main__":
    main()
