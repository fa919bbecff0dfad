"""Sets of true and false statements: three public files, and model-written ones on other subjects."""

import json
import random
from pathlib import Path
from typing import TypeAlias

from hf_icv import read_statements

Rows: TypeAlias = list[tuple[str, int]]

PUBLIC = ("cities", "neg_cities", "larger_than")


def public(folder: Path, name: str) -> Rows:
    """A file's distinct statements in a fixed random order."""
    rows = sorted(set(zip(*read_statements(folder / f"{name}.csv"), strict=True)))
    return random.Random(name).sample(rows, len(rows))


def written(split: str) -> dict[str, Rows]:
    """Two sets for each subject of the split: its facts and as many falsehoods, affirmed and then negated."""
    sets = {}
    for subject, entry in json.loads((Path(__file__).parent / "data/facts.json").read_text()).items():
        if entry["split"] == split:
            claims = _claims(entry["facts"], random.Random(subject))
            sets[subject] = [(entry["affirmed"].format(*claim), holds) for *claim, holds in claims]
            sets[f"{subject}, negated"] = [(entry["negated"].format(*claim), 1 - holds) for *claim, holds in claims]
    return sets


def _claims(facts: dict[str, str], generator: random.Random) -> list[tuple[str, str, int]]:
    """The wrong answers are the right ones shuffled, so that no word gives the label away."""
    wrong = list(facts.values())
    while any(map(str.__eq__, facts.values(), wrong)):
        generator.shuffle(wrong)
    return [(*fact, 1) for fact in facts.items()] + [(*claim, 0) for claim in zip(facts, wrong, strict=True)]
