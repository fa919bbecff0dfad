"""Good chat replies: those that have the manner where it belongs, and do the task.

    python -m benchmarks.chat [MANNER ...] [--ways WAY ...] [--kinds KIND ...]

Join two manners, as in pirate+brevity, to steer with both adapters at once. The peers need `make .venv-peers` and
PYTHONPATH=.venv-peers. Every reply goes to a JSON file in --out, and what is there is not run again. The Python
that the model writes is run.
"""

import argparse
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any, Self

from benchmarks.manners import MANNERS, pairs_of, questions
from benchmarks.tasks import LARGE, MEDIUM, load
from benchmarks.tuning import tune
from benchmarks.work import KINDS, Candidate, Row
from hf_icv import SteeredModelForCausalLM, SteeringConfig
from hf_icv.evaluation.baselines import few_shot
from hf_icv.fit.calibration import sample_continuations, spaced
from hf_icv.fit.examples import check_pairs
from hf_icv.passes.runner import Runner
from hf_icv.runtime.predictor import Divergence, predicting
from hf_icv.tokens.encoding import as_chat, encode_prompt, encode_replies
from hf_icv.tokens.prompts import instructed

SHOTS = 8
ADAPTERS = ("pairs", "its-vector", "from-instruction", "taught")
PROMPTS = ("eight-shot", "instruction")
PEERS = ("repeng", "steering-vectors")

WORK = ("short", "long", "json", "code", "format")


@dataclass(frozen=True)
class Benchmark:
    model: str
    dtype: str
    split: str
    out: Path

    @classmethod
    def of(cls, arguments: argparse.Namespace, split: str) -> Self:
        return cls(
            arguments.model, arguments.dtype, split, arguments.out / Path(arguments.model).name / arguments.dtype
        )

    def rows(self, way: str, name: str, kinds: list[str]) -> dict[str, list[Row]]:
        """The judged replies of each kind, which are written unless they are there."""
        path = self.out / self.split / way / f"{name}.json"
        found = json.loads(path.read_text()) if path.exists() else {}
        if missing := [kind for kind in kinds if kind not in found]:
            candidate = self.candidate(way, [] if way == "unsteered" else name.split("+"))
            found |= candidate.rows(self.split, missing)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(found, indent=1))
        return {kind: found[kind] for kind in kinds}

    def candidate(self, way: str, manners: list[str]) -> Candidate:
        model, tokenizer = load(self.model, self.dtype)
        if way == "eight-shot":
            shots = check_pairs(pairs_of(*manners))
            return Candidate(model, tokenizer, manners, partial(few_shot, demonstrations=shots, chat=True, count=SHOTS))
        if way == "instruction":
            instruction = " ".join(MANNERS[manner].instruction for manner in manners)
            return Candidate(model, tokenizer, manners, partial(instructed, instruction=instruction, chat=True))
        if way in ADAPTERS:
            folders = {manner: self.adapter("pairs" if way == "its-vector" else way, manner) for manner in manners}
            model = SteeredModelForCausalLM.from_pretrained(model, folders[manners[0]], manners[0])
            for manner in manners[1:]:
                model.load_adapter(folders[manner], manner)
            model.set_adapter(manners)
            for config in model.steering_config.values() if way == "its-vector" else ():
                config.rule = "add"
        elif way in PEERS:
            model = self.peer(way, *manners)
        return Candidate(model, tokenizer, manners)

    def adapter(self, way: str, manner: str) -> Path:
        """The folder of an adapter with default settings, which is fitted unless it is there."""
        folder = self.out / "adapters" / f"{way}-{manner}"
        if folder.exists():
            return folder
        base, file = load(self.model, self.dtype), folder.with_suffix(".jsonl")
        if way == "pairs":
            steered = SteeredModelForCausalLM.from_demonstrations(*base, pairs_of(manner), practice_file=file)
        else:
            teacher = load(LARGE, self.dtype) if way == "taught" else None
            steered = SteeredModelForCausalLM.from_instruction(
                *base, MANNERS[manner].instruction, teacher=teacher, practice_file=file
            )
        steered.save_pretrained(folder)
        return folder

    def peer(self, name: str, manner: str) -> SteeredModelForCausalLM:
        """The peer's own vector, at the blocks and the strength that do best on the development questions."""
        from benchmarks import peers

        (model, tokenizer), asked = load(self.model, self.dtype), questions("development")
        vector = peers.fit_both(model, tokenizer, peer_texts(tokenizer, pairs_of(manner)))[name]
        prompts = [question.messages for question in asked]

        def merit(config: SteeringConfig) -> tuple[float, float]:
            rows = Candidate(SteeredModelForCausalLM(model, config, vector), tokenizer, [manner]).rows(
                "development", ["short"]
            )["short"]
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
    return all(row.get(check, True) for check in ("manner", "right", "varied", "whole"))


def figures(found: dict[str, list[Row]], base: dict[str, list[Row]], brief: bool) -> dict[str, float]:
    """A long reply is whole if it has half the tokens of the base model's, or is meant to be `brief`."""
    shown = {}
    for row, plain in zip(found.get("long", []), base.get("long", []), strict=True):
        row["whole"] = brief or row["tokens"] >= plain["tokens"] / 2
    good = {kind: fmean(map(is_good, rows)) for kind, rows in found.items()}
    if good.keys() >= set(WORK):
        shown["all work"] = fmean(good[kind] for kind in WORK)
    shown |= good
    if short := found.get("short"):
        shown |= {f"short: {check}": fmean(row[check] for row in short) for check in ("manner", "right")}
        shown["third"] = fmean(is_good(row) for row in short if row["kind"] == "later")
        if fifth := {row["question"] for row in found.get("fifth", [])}:
            shown["the same, first"] = fmean(is_good(row) for row in short if row["question"] in fifth)
    if long := found.get("long"):
        shown |= {f"long: {check}": fmean(row[check] for row in long) for check in ("manner", "varied")}
        for unit in () if brief else ("words", "tokens"):
            shown[f"long: {unit}"] = median(row[unit] for row in long) / median(row[unit] for row in base["long"])
    return shown


def print_table(way: str, table: dict[str, dict[str, float]]) -> None:
    columns = list(dict.fromkeys(column for row in table.values() for column in row))
    if len(single := [row for name, row in table.items() if "+" not in name]) > 1:
        measured = {column: [row[column] for row in single if column in row] for column in columns}
        table = table | {
            f"mean of {len(single)}": {column: fmean(found) for column, found in measured.items() if found}
        }
    print(f"\n| {way} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, row in table.items():
        print(f"| {name} | {' | '.join(f'{row[column]:.2f}' if column in row else '' for column in columns)} |")


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=MEDIUM)
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--out", type=Path, default=Path("outputs/chat"))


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
        help='"its-vector" is what "pairs" exports. "taught" is from_instruction with the 1.7B model as teacher.',
    )
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--split", choices=("development", "test"), default="test", help="Tune on development alone.")
    add_model_options(parser)
    arguments = parser.parse_args()
    benchmark = Benchmark.of(arguments, arguments.split)
    base = benchmark.rows("unsteered", "base", arguments.kinds)
    print_table("unsteered", {"base": figures(base, base, brief=False)})
    for way in arguments.ways:
        found = {name: benchmark.rows(way, name, arguments.kinds) for name in arguments.manners}
        print_table(way, {name: figures(rows, base, "brevity" in name) for name, rows in found.items()})


if __name__ == "__main__":
    main()
