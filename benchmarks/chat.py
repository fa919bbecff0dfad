"""Good chat replies: those that have the manner, do not loop, and give the right answer.

    python -m benchmarks.chat [--ways WAY ...] [MANNER ...]

Join two manners, as in pirate+brevity, to steer with both adapters at once. The peers need `make .venv-peers` and
PYTHONPATH=.venv-peers. Every reply goes to a JSON file in --out, and what is there is not run again.
"""

import argparse
import itertools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, TypeAlias

from benchmarks.manners import MANNERS, Question, pairs_of, questions
from benchmarks.tasks import LARGE, MEDIUM, load
from benchmarks.tuning import tune
from hf_icv import SteeredModelForCausalLM, SteeringConfig
from hf_icv.evaluation.evaluate import few_shot
from hf_icv.evaluation.scoring import DISTINCT_BIGRAMS, distinct_bigrams
from hf_icv.fit.calibration import sample_continuations, spaced
from hf_icv.fit.examples import check_pairs
from hf_icv.passes.generation import continue_greedily, own_text
from hf_icv.passes.runner import Runner
from hf_icv.runtime.predictor import Divergence, predicting
from hf_icv.tokens.encoding import as_chat, encode_prompt, encode_replies
from hf_icv.tokens.prompts import instructed

NEW_TOKENS, SHOTS = 48, 8
ADAPTERS = ("pairs", "from-instruction", "taught")
PROMPTS = ("unsteered", "eight-shot", "instruction")
PEERS = ("repeng", "steering-vectors")

Row: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Benchmark:
    model: str
    split: str
    out: Path

    def measure(self, way: str, manners: list[str]) -> list[Row]:
        model, _ = load(self.model)
        asked = questions(self.split)
        prompts = [question.messages for question in asked]
        if way in ADAPTERS:
            model = SteeredModelForCausalLM.from_pretrained(model, self.adapter(way, manners[0]), manners[0])
            for manner in manners[1:]:
                model.load_adapter(self.adapter(way, manner), manner)
            model.set_adapter(manners)
        elif way in PEERS:
            model = self.peer(way, *manners)
        elif way == "eight-shot":
            prompts = [few_shot(prompt, check_pairs(pairs_of(*manners)), True, SHOTS) for prompt in prompts]
        elif way == "instruction":
            instruction = " ".join(MANNERS[manner].instruction for manner in manners)
            prompts = [instructed(prompt, instruction, True) for prompt in prompts]
        return self.replies(model, asked, prompts, manners)

    def replies(self, model: Any, asked: list[Question], prompts: list[Any], manners: list[str]) -> list[Row]:
        tokenizer = load(self.model)[1]
        encoded = [encode_prompt(tokenizer, prompt) for prompt in prompts]
        return [
            {
                "kind": question.kind,
                "question": question.messages[-1]["content"],
                "reply": (reply := own_text(tokenizer, output)),
                "manner": all(MANNERS[manner].judge(reply) for manner in manners),
                "right": bool(re.search(question.expected, reply)),
                "varied": distinct_bigrams(output.own) >= DISTINCT_BIGRAMS,
            }
            for question, output in zip(
                asked, continue_greedily(Runner(model), encoded, NEW_TOKENS, "Replying"), strict=True
            )
        ]

    def adapter(self, way: str, manner: str) -> Path:
        """The folder of an adapter with default settings, which is fitted unless it is there."""
        folder = self.out / "adapters" / f"{way}-{manner}"
        if folder.exists():
            return folder
        if way == "pairs":
            steered = SteeredModelForCausalLM.from_demonstrations(*load(self.model), pairs_of(manner))
        else:
            teacher = load(LARGE) if way == "taught" else None
            steered = SteeredModelForCausalLM.from_instruction(
                *load(self.model), MANNERS[manner].instruction, teacher=teacher
            )
        steered.save_pretrained(folder)
        return folder

    def peer(self, name: str, manner: str) -> SteeredModelForCausalLM:
        """The peer's own vector, at the blocks and the strength that do best on the development questions."""
        from benchmarks import peers

        (model, tokenizer), asked = load(self.model), questions("development")
        vector = peers.fit_both(model, tokenizer, peer_texts(tokenizer, pairs_of(manner)))[name]
        prompts = [question.messages for question in asked]

        def merit(config: SteeringConfig) -> tuple[float, float]:
            rows = self.replies(SteeredModelForCausalLM(model, config, vector), asked, prompts, [manner])
            return fmean(map(is_good, rows)), fmean(row["manner"] for row in rows)

        with predicting(Runner(model, repeated=True)) as predictor:
            contexts = [encode_prompt(tokenizer, prompt) for prompt in spaced(prompts, 16)]
            config = tune(Divergence(predictor, sample_continuations(predictor.runner, contexts)), vector, merit)
        return SteeredModelForCausalLM(model, config, vector)


def peer_texts(tokenizer: Any, pairs: list[tuple[Any, ...]]) -> list[tuple[str, str]]:
    """The peers read last tokens only, so give them each reply cut at three points, as repeng's manual does."""

    def cut(prompt: str, reply: str, thirds: int) -> str:
        text = encode_replies(tokenizer, [(as_chat(tokenizer, prompt), reply)])[0].text
        return tokenizer.decode(text.context + text.own[: max(1, len(text.own) * thirds // 3)])

    return [(cut(prompt, source, n), cut(prompt, target, n)) for prompt, source, target in pairs for n in (1, 2, 3)]


def is_good(row: Row) -> bool:
    return row["manner"] and row["right"] and row["varied"]


def figures(rows: list[Row]) -> dict[str, float]:
    return {
        "good": fmean(map(is_good, rows)),
        **{check: fmean(row[check] for row in rows) for check in ("manner", "right", "varied")},
        "told right": fmean(row["right"] for row in rows if row["kind"] == "told"),
        "first turn good": fmean(is_good(row) for row in rows if row["kind"] == "known"),
        "third turn good": fmean(is_good(row) for row in rows if row["kind"] == "later"),
    }


def print_tables(folder: Path) -> None:
    for way in sorted(folder.iterdir()):
        found = {path.stem: json.loads(path.read_text()) for path in sorted(way.glob("*.json"))}
        if single := [rows for name, rows in found.items() if name in MANNERS]:
            found[f"mean of {len(single)}"] = [row for rows in single for row in rows]
        for place, (name, rows) in enumerate(found.items()):
            if place == 0:
                print(f"\n| {way.name} | {' | '.join(figures(rows))} |\n|{'---|' * (len(figures(rows)) + 1)}")
            print(f"| {name} | {' | '.join(f'{value:.2f}' for value in figures(rows).values())} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "manners", nargs="*", default=list(MANNERS), help=f"Among {', '.join(MANNERS)}. All by default."
    )
    parser.add_argument(
        "--ways",
        nargs="+",
        choices=ADAPTERS + PROMPTS + PEERS,
        default=["pairs", "eight-shot"],
        help='"taught" is from_instruction with the 1.7B model as teacher.',
    )
    parser.add_argument("--model", default=MEDIUM)
    parser.add_argument("--split", choices=("development", "test"), default="test", help="Tune on development alone.")
    parser.add_argument("--out", type=Path, default=Path("outputs/chat"))
    arguments = parser.parse_args()
    benchmark = Benchmark(arguments.model, arguments.split, arguments.out / Path(arguments.model).name)
    for way, name in itertools.product(arguments.ways, arguments.manners):
        path = benchmark.out / arguments.split / way / f"{name}.json"
        if not path.exists():
            rows = benchmark.measure(way, name.split("+"))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(rows, indent=1))
            print(f"{way}, {name}: {figures(rows)['good']:.2f}", flush=True)
    print_tables(benchmark.out / arguments.split)


if __name__ == "__main__":
    main()
