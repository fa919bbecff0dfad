"""IFEval's format instructions: in the prompt, as an adapter with the instruction taken out, and both.

    python -m benchmarks.ifeval FILE [MANNER ...]

FILE is data/format/ifeval_single_instr_format.jsonl of github.com/microsoft/llm-steer-instruct: Zhou et al.'s prompts,
as split by Stolfo et al. Every reply goes to a JSON file in --out, and what is there is not run again.
"""

import argparse
import json
import re
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.chat import Benchmark, add_model_options, print_table
from benchmarks.work import Row
from hf_icv.text.repeats import loops
from hf_icv.tokens.prompts import as_turns

NEW_TOKENS = 256
WAYS = {
    "instruction": ("unsteered", "prompt"),
    "adapter": ("pairs", "prompt_without_instruction"),
    "both": ("pairs", "prompt"),
}


class Instruction(NamedTuple):
    id: str
    is_followed: Callable[[str], bool]


# IFEval's strict rules, less its check that a reply in one case is English. The keys name pairs in data/.
INSTRUCTIONS = {
    "lowercase": Instruction("change_case:english_lowercase", str.islower),
    "capitals": Instruction("change_case:english_capital", str.isupper),
    "no_commas": Instruction("punctuation:no_comma", lambda text: bool(text) and "," not in text),
    "quoted": Instruction("startend:quotation", lambda text: len(text) > 1 and text[0] == text[-1] == '"'),
    "titled": Instruction("detectable_format:title", lambda text: bool(re.search(r"<<[^\n]*\w[^\n]*>>", text))),
}


def replies(benchmark: Benchmark, file: Path, manner: str, way: str) -> list[Row]:
    path, instruction = benchmark.out / "ifeval" / way / f"{manner}.json", INSTRUCTIONS[manner]
    if not path.exists():
        steering, column = WAYS[way]
        every = map(json.loads, file.read_text("utf-8").splitlines())
        chats = [as_turns(row[column]) for row in every if row["instruction_id_list"] == [instruction.id]]
        rows = benchmark.candidate(steering, [manner]).replies(chats, NEW_TOKENS)
        for row in rows:
            row |= {"followed": instruction.is_followed(row["reply"].strip()), "varied": not loops(row.pop("ids"))}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(rows, indent=1))
    return json.loads(path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("manners", nargs="*", default=list(INSTRUCTIONS), help=f"Among {', '.join(INSTRUCTIONS)}.")
    add_model_options(parser)
    arguments = parser.parse_args()
    benchmark = Benchmark.of(arguments, "test")
    found = {name: {way: replies(benchmark, arguments.file, name, way) for way in WAYS} for name in arguments.manners}
    for title, checks in (("followed", ["followed"]), ("followed, with no loop", ["followed", "varied"])):
        table = {
            name: {way: fmean(all(row[check] for check in checks) for row in rows) for way, rows in ways.items()}
            for name, ways in found.items()
        }
        print_table(title, table)


if __name__ == "__main__":
    main()
