"""`read_trait`: opposed instructions and their questions, as persona vectors (Chen et al., 2025) publish them."""

import os
import reprlib
from pathlib import Path
from typing import Any, NamedTuple

from hf_icv.data.structured import decode_json, is_trait
from hf_icv.data.text import check_file, check_size, read_text

_KEYS = {"instruction", "questions", "eval_prompt"}  # the last is for a judge, and a fit has none


class Trait(NamedTuple):
    """The arguments of `from_instruction` that a trait file holds. The last two are `None` if it lacks them."""

    instruction: list[str]
    opposite: list[str] | None
    prompts: list[str] | None


def read_trait(path: str | os.PathLike[str], *, encoding: str | None = None) -> Trait:
    """Read a JSON object with `"instruction": [{"pos": ..., "neg": ...}, ...]` and `"questions": [...]`."""
    check_file(path := Path(path))
    check_size(path.stat().st_size, str(path))
    document = decode_json(str(path), read_text(path, encoding), 1)
    if not is_trait(document):
        raise ValueError(f'{path} is not a trait file, which has "instruction": [{{"pos": ..., "neg": ...}}, ...].')
    if unread := [key for key, value in document.items() if key not in _KEYS and isinstance(value, list)]:
        raise ValueError(
            f'{path} has the list {unread[0]!r}, which would not be read. Call it "questions", or remove it.'
        )

    def texts(values: Any, what: str) -> list[str]:
        if not isinstance(values, list):
            raise ValueError(f"{path}: the {what}s must be a list, not {reprlib.repr(values)}.")
        for number, value in enumerate(values, start=1):
            if type(value) is not str or not value.strip():
                raise ValueError(f"{path}: {what} {number} is {reprlib.repr(value)}. Give it a text.")
        return [value.strip() for value in values]

    sides = [each if isinstance(each, dict) else {} for each in document["instruction"]]
    if unread := [key for each in sides for key in each if key not in ("pos", "neg")]:
        raise ValueError(f'{path}: an instruction has {unread[0]!r}. It may have only "pos" and "neg".')
    positive, negative = ([each.get(side) for each in sides] for side in ("pos", "neg"))
    return Trait(
        texts(positive, '"pos" instruction'),
        texts(negative, '"neg" instruction') if any(negative) else None,
        texts(document.get("questions", []), "question") or None,
    )
