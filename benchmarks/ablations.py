"""When decay helps, how many demonstrations are needed, and how much it matters which they are.

python -m benchmarks.ablations --yelp DIR {decay,demonstrations,sets}
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.tasks import TASKS, YELP_HELP, Task, load
from hf_icv import ExponentialDecay, SteeredModelForCausalLM
from hf_icv.evaluation.bench import Bench

DECAY = ExponentialDecay(0.9, floor=0.3)
COUNTS = (1, 4, 16, 64)
LONG = 80


def decay(yelp: Path) -> None:
    print("| New tokens | Strength | Constant | Decaying |\n|---|---|---|---|")
    task = TASKS["smol-negative"]
    steered = SteeredModelForCausalLM.from_demonstrations(*load(task.model), task.pairs(yelp))
    short = task.bench("test")
    setup = replace(short.setup, prompts=short.setup.prompts[::3], max_new_tokens=LONG)
    for bench in (short, Bench(short.runner, short.tokenizer, setup)):
        for strength in (1, 2):
            cells = []
            for processors in ([], [DECAY]):
                options = {"steering_strength": strength, "logits_processor": processors}
                found = bench.scorer.score("", strength, bench.generate(steered, bench.scorer.prompts, **options))
                cells.append(f"{found.clean.value:.2f} ({found.attribute.value:.2f}, {found.perplexity:.0f})")
            print(f"| {bench.setup.max_new_tokens} | {strength} | {' | '.join(cells)} |", flush=True)
    print("Cells are clean successes (share with the attribute, median perplexity).")


def clean_successes(task: Task, bench: Bench, pairs: list[tuple[Any, ...]], **recipe: Any) -> float:
    steered = SteeredModelForCausalLM.from_demonstrations(*load(task.model), pairs, **recipe)
    return bench.scorer.score("", 1, bench.generate(steered, bench.scorer.prompts)).clean.value


def demonstrations(yelp: Path) -> None:
    task = TASKS["smol-negative"]
    bench = task.bench("test")
    print(f"| Method | {' | '.join(map(str, COUNTS))} |\n|{'---|' * (len(COUNTS) + 1)}")
    for method in ("preference", "mean"):
        cells = [clean_successes(task, bench, task.pairs(yelp, count), method=method) for count in COUNTS]
        print(f"| {method} | {' | '.join(f'{cell:.2f}' for cell in cells)} |", flush=True)


def sets(yelp: Path) -> None:
    task = TASKS["smol-negative"]
    bench = task.bench("test")
    choices = {f"rows {first + 1} to {first + 16}": task.pairs(yelp, 16, first) for first in (16, 32, 48)}
    choices["the other file, reversed"] = [pair[::-1] for pair in TASKS["smol-positive"].pairs(yelp)]
    for name, pairs in choices.items():
        print(f"{name}: {clean_successes(task, bench, pairs):.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    questions = {question.__name__: question for question in (decay, demonstrations, sets)}
    parser.add_argument("question", choices=questions)
    parser.add_argument("--yelp", type=Path, required=True, help=YELP_HELP)
    arguments = parser.parse_args()
    questions[arguments.question](arguments.yelp)
