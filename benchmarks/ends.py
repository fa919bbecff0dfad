"""The share of long greedy texts that do not loop, at strength −1 of each adapter in model_cards/.

    python -m benchmarks.ends [NAME ...]

A chat adapter answers the chat benchmark's long requests, and any other continues the sentiment benchmark's openings.
Every text goes to a JSON file in --out.
"""

import argparse
import json
from functools import cache
from pathlib import Path
from statistics import fmean

from benchmarks.chat import print_table
from benchmarks.tasks import DATA, MEDIUM, SMALL, load
from benchmarks.work import Candidate, Row, tasks
from hf_icv import SteeredModelForCausalLM
from hf_icv.evaluation.tasks import NEW_TOKENS
from hf_icv.text.repeats import loops
from hf_icv.tokens.prompts import as_turns

CARDS = Path(__file__).parents[1] / "model_cards"
NAMES = ("cheerful", "brevity", "exclamations", "pirate", "optimism", "outgoing")
CONTINUATION_TOKENS = 64


@cache
def texts(name: str | None, split: str, chat_dtype: str | None) -> list[Row]:
    """Of the adapter at −1, or of the base model for `None`. Without a `chat_dtype`, they are continuations."""
    if chat_dtype is None:
        model, tokenizer = load(SMALL)
        prompts, tokens = json.loads((DATA / "openers.json").read_text())[split], CONTINUATION_TOKENS
    else:
        model, tokenizer = load(MEDIUM, chat_dtype)
        prompts, tokens = [as_turns(task.prompt) for task in tasks(split, "long")], NEW_TOKENS["long"]
    if name is not None:
        model = SteeredModelForCausalLM.from_pretrained(model, CARDS / name)
        model.steering_config["default"].strength = -1
    rows = Candidate(model, tokenizer, []).replies(prompts, tokens)
    return [{"varied": not loops(row.pop("ids"))} | row for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=NAMES, help=f"Among {', '.join(NAMES)}. All by default.")
    parser.add_argument("--split", choices=("development", "test"), default="test", help="Tune on development alone.")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16", help="Of the chat model.")
    parser.add_argument("--out", type=Path, default=Path("outputs/ends"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.names:
        setting = arguments.split, None if name == "cheerful" else arguments.dtype
        found = {"at -1": texts(name, *setting), "at 0": texts(None, *setting)}
        (arguments.out / f"{name}.json").write_text(json.dumps(found, indent=1))
        print_table("no loop", {name: {way: fmean(row["varied"] for row in rows) for way, rows in found.items()}})


if __name__ == "__main__":
    main()
