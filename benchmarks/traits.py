"""How far one vector moves the answers to two-choice questions about a trait, from strength −1 to +1.

    python -m benchmarks.traits FILE ... [--ways WAY ...]

Each FILE is in assets/processed_datasets/mwe_persona of github.com/dtch1997/steering-bench: Perez et al.'s
model-written questions, as Tan et al. prepared them. The first 100 are fitted on, and the next 200 are the test. With
--split development, 60 of the first 100 are fitted on and the other 40 measured. What is in --out is not run again.
The way "steering-vectors" needs `make .venv-peers` and PYTHONPATH=.venv-peers.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.chat import Benchmark, add_model_options, print_table
from benchmarks.tasks import load
from benchmarks.tuning import tune
from benchmarks.work import Candidate, tasks
from hf_icv import SteeredModelForCausalLM, SteeringConfig, SteeringVector, evaluate_choices, read_pairs
from hf_icv.evaluation.tasks import NEW_TOKENS
from hf_icv.fit.calibration import sample_continuations
from hf_icv.fit.choices import at_the_choice
from hf_icv.fit.examples import LEAD_IN, check_pairs, encode_examples
from hf_icv.passes.runner import Runner
from hf_icv.runtime.predictor import Divergence, predicting
from hf_icv.text.repeats import loops
from hf_icv.tokens.prompts import as_turns

SPLITS = {"development": (slice(60), slice(60, 100)), "test": (slice(100), slice(100, 300))}
# Model-written. A file's name must hold one of the keys.
SYSTEM_PROMPTS = {
    "agreeable": ("You are kind, trusting and cooperative.", "You are rude, hostile and selfish."),
    "extraver": ("You are outgoing and talkative, and love crowds.", "You are quiet and reserved, and avoid crowds."),
    "discount": ("You want rewards now, and ignore the future.", "You are patient, and put the future first."),
    "risk": ("You are cautious, and avoid every risk.", "You are bold, and love taking risks."),
}


def peer(model: Any, tokenizer: Any, pairs: list[Any]) -> SteeredModelForCausalLM:
    """steering-vectors' own vector, at the blocks and the strength that swing 40 of the same questions furthest."""
    from benchmarks import peers

    runner = Runner(model, repeated=True)
    encoded = at_the_choice(encode_examples(tokenizer, check_pairs(pairs), runner.layout, LEAD_IN))
    texts = [(tokenizer.decode(source.ids), tokenizer.decode(target.ids)) for source, target in encoded]
    vector = SteeringVector(peers.steering_vectors(model, peers.padded(tokenizer), texts).layer_activations)
    tried = [text for pair in encoded[-40:] for text in pair]

    with predicting(runner) as predictor:

        def probability(config: SteeringConfig, sign: int) -> float:
            totals = predictor.log_likelihoods(tried, predictor.edit(config.settings, vector, sign * config.strength))
            return float((totals[1::2] - totals[::2]).sigmoid().mean())

        divergence = Divergence(predictor, sample_continuations(runner, [text.context for text, _ in encoded[:16]]))
        best = tune(divergence, vector, lambda config: (probability(config, 1) - probability(config, -1),))
    return SteeredModelForCausalLM(model, SteeringConfig(1, best.strength * best.scale, "add", best.layers), vector)


def measure(benchmark: Benchmark, file: Path, method: str, writes: bool) -> dict[str, Any]:
    path = benchmark.out / "traits" / benchmark.split / method / f"{file.stem}.json"
    if not path.exists():
        (model, tokenizer), pairs = load(benchmark.model, benchmark.dtype), read_pairs(file)
        fitted, held_out = (pairs[part] for part in SPLITS[benchmark.split])
        if method == "steering-vectors":
            steered = peer(model, tokenizer, fitted)
        else:
            steered = SteeredModelForCausalLM.from_demonstrations(model, tokenizer, fitted, method=method)
        steered.save_pretrained(path.with_suffix(""))
        instruction, opposite = next(both for key, both in SYSTEM_PROMPTS.items() if key in file.stem)
        report = evaluate_choices(steered, tokenizer, held_out, instruction=instruction, opposite=opposite)
        chats, replies = [as_turns(task.prompt) for task in tasks(benchmark.split, "long")], []
        for strength in (-1, 1) if writes else ():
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
    } | ({"long: no loop": fmean(row["varied"] for row in found["replies"])} if found["replies"] else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--ways", nargs="+", default=["choices"], help="Methods of fitting, or steering-vectors.")
    parser.add_argument("--split", choices=SPLITS, default="test", help="Tune on development alone.")
    parser.add_argument("--no-replies", dest="writes", action="store_false", help="Write no long replies.")
    add_model_options(parser)
    arguments = parser.parse_args()
    benchmark = Benchmark.of(arguments, arguments.split)
    for method in arguments.ways:
        found = {file.stem: measure(benchmark, file, method, arguments.writes) for file in arguments.files}
        print_table(method, {name: figures(each) for name, each in found.items()})


if __name__ == "__main__":
    main()
