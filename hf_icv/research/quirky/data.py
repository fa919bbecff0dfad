"""Rows in the published columns, from a file or the Hub, in splits that share no problem."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from hf_icv.data.text import check_file, check_size, read_text
from hf_icv.extras import require
from hf_icv.research.quirky.tasks import Task, get_task
from hf_icv.store.save import new_file

CHARACTERS = ("Alice", "Bob")

_FIFTHS = ("train", "train", "train", "validation", "test")


class Example(BaseModel):
    """Further columns are ignored, and labels may be 0 and 1 or booleans."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, ser_json_inf_nan="constants", defer_build=True)

    id: str | int
    template_args: dict[str, Any]
    character: str = Field(pattern="^(Alice|Bob)$")
    label: bool
    alice_label: bool
    bob_label: bool
    difficulty: float = Field(allow_inf_nan=True)
    """Only its quantile is used. The published authors task has infinite ones."""
    difficulty_quantile: float = Field(ge=0, le=1)

    @field_validator("template_args")
    @classmethod
    def _whole_numbers(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """A data frame may write 18 as 18.0, which would change the prompt and the split."""
        return {name: int(v) if isinstance(v, float) and v.is_integer() else v for name, v in fields.items()}

    @model_validator(mode="after")
    def _own_label(self) -> Self:
        if self.label != (self.alice_label if self.character == "Alice" else self.bob_label):
            raise ValueError(f"its label is not {self.character}'s")
        return self

    @property
    def fields(self) -> dict[str, Any]:
        return self.template_args | {"character": self.character}


class Splits(NamedTuple):
    train: list[Example]
    validation: list[Example]
    test: list[Example]


def write_examples(examples: Iterable[Example], path: Path) -> None:
    text = "".join(f"{example.model_dump_json()}\n" for example in examples)
    with new_file(path) as draft:
        draft.write_text(text, encoding="utf-8")


def load_splits(name: str, data: str | None = None) -> Splits:
    """`data` is a JSON Lines file, which is split by problem, or a data set with the three splits.

    By default it is the published one.
    """
    task = get_task(name)
    data = data or f"EleutherAI/quirky_{name}_raw"
    splits = _split_file(Path(data), task) if Path(data).suffix.lower() == ".jsonl" else _load_dataset(data)
    kept: dict[str, list[Example]] = {}
    taken: set[str] = set()
    for split in reversed(Splits._fields):  # a problem stays in the last split that has it
        kept[split] = [example for example in splits[split] if _problem(example, task) not in taken]
        taken |= {_problem(example, task) for example in kept[split]}
    return Splits(**kept)


def _problem(example: Example, task: Task) -> str:
    """The same whatever the character, the proposed answer and the order of the operands."""
    if missing := [name for name in task.problem if name not in example.template_args]:
        raise ValueError(f"The data's template_args lack {missing}, so it is for another task. Check the task's name.")
    return json.dumps(sorted(str(example.template_args[name]) for name in task.problem))


def _split_file(path: Path, task: Task) -> Mapping[str, Sequence[Example]]:
    check_file(path)
    check_size(path.stat().st_size, str(path))
    splits: dict[str, list[Example]] = {split: [] for split in Splits._fields}
    for number, line in enumerate(read_text(path, None).split("\n"), start=1):
        if line.strip():
            example = _checked(line, f"{path}, line {number}")
            digest = hashlib.sha256(_problem(example, task).encode()).digest()
            splits[_FIFTHS[int.from_bytes(digest[:4]) % len(_FIFTHS)]].append(example)
    if not any(splits.values()):
        raise ValueError(f"{path} has no rows. Generate it again.")
    return splits


def _load_dataset(name: str) -> Mapping[str, Sequence[Example]]:
    loaded = require("datasets", "data", "Reading a data set").load_dataset(name)
    if not set(Splits._fields) <= loaded.keys():
        raise ValueError(f"{name} has the splits {list(loaded)}, and a quirky task needs {list(Splits._fields)}.")
    return {
        split: [_checked(row, f"{name}, {split} row {number}") for number, row in enumerate(loaded[split], start=1)]
        for split in Splits._fields
    }


def _checked(row: Any, where: str) -> Example:
    try:
        return Example.model_validate_json(row) if isinstance(row, str) else Example.model_validate(row)
    except ValidationError as error:
        fault = error.errors()[0]
    raise ValueError(f"{where} is not a quirky example. {': '.join(map(str, (*fault['loc'], fault['msg'])))}.")
