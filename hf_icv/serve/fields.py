"""The base of a request's parts: strict about what would change the reply, and blind to what would not."""

import json
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hf_icv.serve.errors import Refusal

# Clients send these unasked, at values that ask for nothing.
_IDLE: dict[str, list[Any]] = {
    "best_of": [1],
    "echo": [False],
    "logprobs": [False],
    "top_k": [0, -1],
    "top_logprobs": [0],
    "stop": [""],
    "suffix": [""],
    "use_beam_search": [False],
    "function_call": ["none", "auto"],  # as there are no functions
    "functions": [[]],
    "tools": [[]],
    "tool_calls": [[]],
    "tool_choice": ["auto"],
    "annotations": [[]],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
}
# For the sender's own books, or for OpenAI's.
_LABELS = frozenset(
    ("user", "safety_identifier", "metadata", "store", "service_tier", "prompt_cache_key", "prompt_cache_retention")
)
# OpenAI's client adds the first three to a message that it has parsed or streamed, and sends them back.
_LEFTOVERS = frozenset(("parsed", "parsed_arguments", "index", "cache_control"))
_IGNORED = _LABELS | _LEFTOVERS
_AS_THEY_ARE = frozenset(("steering", "parameters", "schema", "chat_template_kwargs"))

_Item = TypeVar("_Item")
# To list every fault of a megabyte would take seconds, and a gigabyte.
Many = Annotated[list[_Item], Field(fail_fast=True)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True, frozen=True)

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(json.dumps(_without_idle(json.loads(body))))
        except ValidationError as error:
            raise _explained(error) from None
        except (ValueError, RecursionError) as error:
            raise Refusal(f"The body is not valid JSON: {error}") from None


def _without_idle(given: Any) -> Any:
    """Also without nulls, which stand for the default. Adapters' names and schemas are the user's own."""
    if isinstance(given, list) and given and isinstance(given[0], dict):
        return list(map(_without_idle, given))
    if not isinstance(given, dict):
        return given
    kept = {name: value for name, value in given.items() if value is not None and not _is_idle(name, value)}
    return {name: value if name in _AS_THEY_ARE else _without_idle(value) for name, value in kept.items()}


def _is_idle(name: str, value: Any) -> bool:
    return name in _IGNORED or any(type(value) is type(idle) and value == idle for idle in _IDLE.get(name, ()))


def _explained(error: ValidationError) -> Refusal:
    """Of a union's faults, the deepest is the one for the branch that was meant."""
    fault = max(error.errors(), key=lambda fault: len(fault["loc"]))
    steps = (step for step in fault["loc"] if isinstance(step, int) or not (step in ("str", "float") or "[" in step))
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in steps).lstrip(".")
    if fault["type"] == "extra_forbidden":
        return Refusal(f"{param} is not supported. Leave it out.", param, "unsupported_parameter")
    if fault["type"] == "missing":
        return Refusal(f"{param} is required.", param, "missing_required_parameter")
    given = json.dumps(fault["input"], default=str)[:60]
    return Refusal(f"{param or 'The body'} cannot be {given}: {fault['msg']}.", param or None, "invalid_value")
