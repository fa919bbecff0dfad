"""Clean successes of the untuned recipe, beside tuned peers and prompting.

    make .venv-peers
    PYTHONPATH=.venv-peers .venv/bin/python -m benchmarks.quality --yelp DIR [TASK ...]

Each task's results, with every generated text, go to a JSON file in --out. The table covers all files there.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from benchmarks.tasks import TASKS, YELP_HELP, Task, load
from hf_icv import SteeredModelForCausalLM, SteeringConfig, SteeringVector, fit_icv
from hf_icv.adapter.calibration import find_scale
from hf_icv.evaluation.bench import Bench
from hf_icv.evaluation.prompting import few_shot, instructed
from hf_icv.icv.demonstrations import check_pairs
from hf_icv.models.encoding import encode_text
from hf_icv.reports.report import Result

PEER_DOSES = (0.6, 1.0, 1.6)  # times the scale that gives a KL of 0.5, since no scale carries over


def peer_texts(tokenizer: Any, pairs: list[tuple[Any, ...]]) -> list[tuple[str, str]]:
    """The peers read last tokens only, so give them each reply cut at three points, as repeng's manual does."""
    if len(pairs[0]) == 2:
        return pairs

    def cut(prompt: str, reply: str, thirds: int) -> str:
        text = encode_text(tokenizer, reply, prompt)
        return tokenizer.decode(text.context + text.own[: max(1, len(text.own) * thirds // 3)])

    return [(cut(prompt, source, n), cut(prompt, target, n)) for prompt, source, target in pairs for n in (1, 2, 3)]


def tune(bench: Bench, vector: SteeringVector) -> SteeringConfig:
    """The layers and strength with the most clean successes on the development prompts."""
    depth, count = bench.runner.layout.depth, len(bench.scorer.prompts)
    tried = []
    for layers in ([depth // 2], range(depth // 3, 2 * depth // 3)):
        config = SteeringConfig(rule="add", layers=layers)
        config.scale = find_scale(bench.divergence, bench.shift(config, vector), 0.5).scale
        model = SteeredModelForCausalLM(bench.runner.model, config, vector)
        for dose in PEER_DOSES:
            result = bench.scorer.score("", dose, bench.generate(model, bench.scorer.prompts, steering_strength=dose))
            setting = SteeringConfig(dose, config.scale, "add", layers)
            tried.append(((round(result.clean.value * count), result.attribute.value), setting))
    return max(tried, key=lambda entry: entry[0])[1]


def run(task: Task, yelp: Path, out: Path) -> dict[str, Any]:
    from benchmarks import peers

    (model, tokenizer), pairs = load(task.model), task.pairs(yelp)
    started = time.perf_counter()
    ours = SteeredModelForCausalLM.from_demonstrations(model, tokenizer, pairs)
    seconds = time.perf_counter() - started
    ours.save_pretrained(out)
    bench = task.bench("test", pairs)

    def measure(name: str, config: SteeringConfig, vector: SteeringVector) -> Result:
        print(f"{name}: {config}", flush=True)
        return bench.steered(name, 1.0, config, vector)

    results = [
        bench.unsteered,
        measure("hf_icv", ours.steering_config["default"], ours.steering_vector["default"]),
        bench.prompted("instruction", lambda prompt, chat: instructed(prompt, task.instruction, chat)),
        bench.prompted("five-shot", lambda prompt, chat: few_shot(prompt, check_pairs(pairs), chat)),
    ]
    paper = fit_icv(model, tokenizer, pairs, method="pca", read="last")
    results.append(measure("mlp, λ = 0.1", SteeringConfig(0.1, rule="mlp"), paper))
    development = task.bench("development", pairs)
    for name, vector in peers.fit_both(model, tokenizer, peer_texts(tokenizer, pairs)).items():
        results.append(measure(name, tune(development, vector), vector))
    return {"fit_seconds": seconds, "results": [result.model_dump() for result in results]}


def print_table(out: Path) -> None:
    found = {name: json.loads(path.read_text())["results"] for name in TASKS if (path := out / f"{name}.json").exists()}
    names = [result["name"] for result in next(iter(found.values()))]
    rows = {task: [result["clean"]["value"] for result in results] for task, results in found.items()}
    rows["mean"] = [sum(column) / len(column) for column in zip(*rows.values(), strict=True)]
    print(f"| Task | {' | '.join(names)} |\n|{'---|' * (len(names) + 1)}")
    for task, values in rows.items():
        print(f"| {task} | {' | '.join(f'{value:.2f}' for value in values)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=f"Among {', '.join(TASKS)}. All by default.")
    parser.add_argument("--yelp", type=Path, required=True, help=YELP_HELP)
    parser.add_argument("--out", type=Path, default=Path("outputs/quality"), help="Tasks found here are not rerun.")
    arguments = parser.parse_args()
    for name in arguments.tasks:
        path = arguments.out / f"{name}.json"
        if not path.exists():
            print(name, flush=True)
            path.write_text(json.dumps(run(TASKS[name], arguments.yelp, arguments.out / name), indent=1))
    print_table(arguments.out)


if __name__ == "__main__":
    main()
