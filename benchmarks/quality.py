"""Clean successes in sentiment of the untuned recipe, beside tuned peers and prompting.

    make .venv-peers
    PYTHONPATH=.venv-peers .venv/bin/python -m benchmarks.quality --yelp DIR [TASK ...]

Each task's results, with every generated text, go to a JSON file in --out. The table covers all files there.
"""

import argparse
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.tasks import TASKS, YELP_HELP, Task, load
from benchmarks.tuning import tune
from hf_icv import SteeredModelForCausalLM, SteeringConfig, SteeringVector, fit_icv
from hf_icv.evaluation.baselines import few_shot
from hf_icv.evaluation.bench import Bench
from hf_icv.fit.examples import check_pairs
from hf_icv.store.report import Result
from hf_icv.tokens.prompts import instructed


def merit(bench: Bench, vector: SteeringVector, config: SteeringConfig) -> tuple[float, float]:
    model = SteeredModelForCausalLM(bench.runner.model, config, vector)
    result = bench.scorer.score("", None, bench.generate(model, bench.scorer.prompts))
    return result.clean.value, result.attribute.value


def rivals(task: Task, bench: Bench, pairs: list[tuple[Any, ...]]) -> Iterator[Result]:
    from benchmarks import peers

    model, tokenizer = load(task.model)
    yield bench.prompted("instruction", lambda prompt, chat: instructed(prompt, task.instruction, chat))
    yield bench.prompted("five-shot", lambda prompt, chat: few_shot(prompt, check_pairs(pairs), chat))
    paper = fit_icv(model, tokenizer, pairs, method="pca", read="last")
    yield bench.steered("mlp, λ = 0.1", 1.0, SteeringConfig(0.1, rule="mlp"), paper)
    development = task.bench("development")
    for name, vector in peers.fit_both(model, tokenizer, pairs).items():
        config = tune(development.divergence, vector, partial(merit, development, vector))
        print(f"{name}: {config}", flush=True)
        yield bench.steered(name, 1.0, config, vector)


def run(task: Task, yelp: Path, out: Path, alone: bool) -> dict[str, Any]:
    pairs = task.pairs(yelp)
    ours = SteeredModelForCausalLM.from_demonstrations(*load(task.model), pairs)
    ours.save_pretrained(out)
    bench = task.bench("test")
    results = [
        bench.unsteered,
        bench.steered("hf_icv", 1.0, ours.steering_config["default"], ours.steering_vector["default"]),
    ]
    results += () if alone else rivals(task, bench, pairs)
    return {"results": [result.model_dump() for result in results]}


def print_table(out: Path) -> None:
    found = {name: json.loads(path.read_text())["results"] for name in TASKS if (path := out / f"{name}.json").exists()}
    names = [result["name"] for result in max(found.values(), key=len)]
    rows = {task: [result["clean"]["value"] for result in results] for task, results in found.items()}
    whole = [values for values in rows.values() if len(values) == len(names)]
    rows["mean of the whole rows"] = [sum(column) / len(column) for column in zip(*whole, strict=True)]
    print(f"| Task | {' | '.join(names)} |\n|{'---|' * (len(names) + 1)}")
    for task, values in rows.items():
        print(f"| {task} | {' | '.join(f'{value:.2f}' for value in values)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=f"Among {', '.join(TASKS)}. All by default.")
    parser.add_argument("--yelp", type=Path, required=True, help=YELP_HELP)
    parser.add_argument("--out", type=Path, default=Path("outputs/quality"), help="Tasks found here are not rerun.")
    parser.add_argument("--alone", action="store_true", help="Leave out the peers and prompting, which take most time.")
    arguments = parser.parse_args()
    for name in arguments.tasks:
        path = arguments.out / f"{name}.json"
        if not path.exists():
            print(name, flush=True)
            path.write_text(
                json.dumps(run(TASKS[name], arguments.yelp, arguments.out / name, arguments.alone), indent=1)
            )
    print_table(arguments.out)


if __name__ == "__main__":
    main()
