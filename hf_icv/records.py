"""The base class of everything that is stored as JSON."""

import json
import reprlib
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

Name = Annotated[str, Field(min_length=1, max_length=4096)]
Count = Annotated[int, Field(ge=0, lt=2**31)]


class Record(BaseModel):
    """Immutable and strictly typed, with no unknown field, NaN or infinity."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def having(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)

    @classmethod
    def parse(cls, data: Any, where: str) -> Self:
        """Check decoded JSON, and name the first field that is wrong."""
        try:
            return cls.model_validate_json(json.dumps(data), strict=True)
        except ValidationError as error:
            fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))
        problem = {
            "missing": "is missing",
            "extra_forbidden": "is not part of the format, unless a newer hf_icv added it",
        }.get(fault["type"], f"is {reprlib.repr(fault['input'])} ({fault['msg']})")
        raise ValueError(f"{where} is not valid: the field {field!r} {problem}. Mend it, or save it again.")


def optional(default: Any = None) -> Any:
    """A field that is left out of the JSON while it has its default, so that older releases can read the rest."""
    return Field(default=default, exclude_if=lambda value: value == default)
