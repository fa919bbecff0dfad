"""The part of OpenAI's requests that is offered. Anything else is refused by name."""

import json
from abc import abstractmethod
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hf_icv.runtime.decay import ExponentialDecay, LambdaDecay, parse_decay
from hf_icv.serve.catalog import Catalog
from hf_icv.serve.errors import Refusal
from hf_icv.serve.job import Job, Sampling
from hf_icv.serve.moderation import check_texts
from hf_icv.tokens.prompts import Prompt

MAX_MESSAGES = 1000

# Clients send these unasked, at values that ask for nothing.
_IDLE: dict[str, list[Any]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "logprobs": [False],
    "top_logprobs": [0],
    "top_k": [0, -1],
    "stop": [""],
    "store": [False],
    "metadata": [{}],
    "service_tier": ["auto", "default"],
    "tools": [[]],
    "functions": [[]],
    "tool_calls": [[]],
    "tool_choice": ["none", "auto"],  # as there are no tools
    "parallel_tool_calls": [False, True],
    "annotations": [[]],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
}

_Item = TypeVar("_Item")
# To list every fault of a megabyte would take seconds, and a gigabyte.
Many = Annotated[list[_Item], Field(fail_fast=True)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Length = Annotated[int, Field(ge=1)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True, frozen=True)

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(json.dumps(_without_idle(json.loads(body))))
        except ValidationError as error:
            raise _explained(error) from None
        except (ValueError, RecursionError) as error:
            raise Refusal(f"The body is not valid JSON: {error}") from None


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Many[TextPart] | str

    def turn(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Request(_Strict):
    """What both routes for replies take."""

    model: str
    steering: float | dict[str, float] | None = None
    decay: str | None = None
    probes: Many[str] = Field(default_factory=list)
    stop_on: Many[str] = Field(default_factory=list)
    max_tokens: Length | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Length | None = None
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict, max_length=1024)
    seed: int | None = None
    stop: Annotated[list[Stop], Field(max_length=4)] | Stop = Field(default_factory=list)
    stream: bool = False
    stream_options: StreamOptions | None = None
    user: str | None = None
    """Only a label for the sender's own books."""

    @classmethod
    def read(cls, catalog: Catalog, body: bytes) -> tuple[Self, Job]:
        """The request in a JSON body, and the job that it asks for."""
        request = cls.parse(body)
        if request.stream_options is not None and not request.stream:
            raise Refusal("stream_options is only for a request with stream.", "stream_options")
        return request, request._job(catalog)

    @abstractmethod
    def given(self) -> Prompt | tuple[int, ...]: ...

    @abstractmethod
    def length(self) -> int | None: ...

    def _job(self, catalog: Catalog) -> Job:
        names = {"temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty", "logit_bias", "seed"}
        return catalog.job(
            self.given(),
            catalog.strengths(self.model, self.steering),
            Sampling(**self.model_dump(include=names, exclude_none=True)),
            max_new_tokens=self.length(),
            decay=self.chosen_decay(),
            stops=[self.stop] if isinstance(self.stop, str) else self.stop,
            probes=self.probes,
            stop_on=self.stop_on,
        )

    def chosen_decay(self) -> LambdaDecay | None:
        try:
            return None if self.decay is None else parse_decay(self.decay) or ExponentialDecay(1.0)
        except ValueError as error:
            raise Refusal(str(error), "decay") from error


class ChatRequest(Request):
    messages: Annotated[Many[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Length | None = None

    def given(self) -> list[dict[str, str]]:
        return [message.turn() for message in self.messages]

    def length(self) -> int | None:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise Refusal("max_tokens and max_completion_tokens differ. Give one of them.", "max_tokens")
        return self.max_completion_tokens or self.max_tokens


class CompletionRequest(Request):
    prompt: str | Many[int] | Many[str] | Many[Many[int]]

    def given(self) -> str | tuple[int, ...]:
        prompt: Any = self.prompt
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            if len(prompt) > 1:
                raise Refusal("Several prompts in one request are not supported. Send one for each.", "prompt")
            (prompt,) = prompt
        return prompt if isinstance(prompt, str) else tuple(prompt)

    def length(self) -> int:
        return self.max_tokens or 16


class ModerationRequest(_Strict):
    input: str | Annotated[Many[str] | Many[TextPart], Field(min_length=1, max_length=MAX_MESSAGES)]
    model: str | None = None
    """Clients send the name of one of OpenAI's. The probes answer whatever it is."""

    @classmethod
    def read(cls, catalog: Catalog, body: bytes) -> list[str]:
        """The texts to give a result for. As with OpenAI, a list of parts is one text."""
        given = cls.parse(body).input
        texts = [given] if isinstance(given, str) else [each for each in given if isinstance(each, str)]
        texts = texts or ["\n".join(each.text for each in given if isinstance(each, TextPart))]
        check_texts(catalog, texts)
        return texts


def _without_idle(given: Any) -> Any:
    """Also without nulls, which stand for the default. The keys of `steering` are adapters' names, and all stay."""
    if isinstance(given, list) and given and isinstance(given[0], dict):
        return list(map(_without_idle, given))
    if not isinstance(given, dict):
        return given
    kept = {name: value for name, value in given.items() if value is not None and not _is_idle(name, value)}
    return {name: value if name == "steering" else _without_idle(value) for name, value in kept.items()}


def _is_idle(name: str, value: Any) -> bool:
    return any(type(value) is type(idle) and value == idle for idle in _IDLE.get(name, ()))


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
