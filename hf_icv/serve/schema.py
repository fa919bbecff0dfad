"""The part of OpenAI's requests that is offered, and the jobs that they ask for."""

from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from hf_icv.runtime.decay import ExponentialDecay, LambdaDecay, parse_decay
from hf_icv.serve.catalog import Catalog
from hf_icv.serve.errors import Refusal
from hf_icv.serve.fields import Many, Strict
from hf_icv.serve.grammar import Grammar
from hf_icv.serve.job import Job, Sampling
from hf_icv.serve.messages import Message, NamedTool, ResponseFormat, TextPart, Tool, schema_of_calls
from hf_icv.serve.moderation import check_texts
from hf_icv.serve.parts import ForcedCall, Splitter
from hf_icv.tokens.chat import refuse_unknown_variables
from hf_icv.tokens.prompts import Prompt

MAX_MESSAGES = 1000
MAX_CHOICES = 128

Stop = Annotated[str, Field(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Length = Annotated[int, Field(ge=-1)]
"""−1 is as many as fit."""
Top = Annotated[int, Field(ge=0, le=20)]


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Request(Strict):
    """What both routes for replies take."""

    model: str
    steering: float | dict[str, float] | None = None
    decay: str | None = None
    probes: Many[str] = Field(default_factory=list)
    stop_on: Many[str] = Field(default_factory=list)
    max_tokens: Length | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=1)] | None = None
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict, max_length=1024)
    seed: int | None = None
    stop: Many[Stop] | Stop = Field(default_factory=list)
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None

    @classmethod
    def read(cls, catalog: Catalog, body: bytes) -> tuple[Self, list[Job]]:
        """The request in a JSON body, and the jobs that it asks for: `n` for each prompt."""
        request = cls.parse(body)
        if request.stream_options is not None and not request.stream:
            raise Refusal("stream_options is only for a request with stream.", "stream_options")
        return request, [
            replace(job, sampling=replace(job.sampling, seed=job.sampling.seed + number))
            for job in request._jobs(catalog)
            for number in range(request.n)
        ]

    def splitter(self, catalog: Catalog, job: Job) -> Splitter:
        """What tells the parts of the job's reply apart."""
        return Splitter()

    def chosen_decay(self) -> LambdaDecay | None:
        try:
            return None if self.decay is None else parse_decay(self.decay) or ExponentialDecay(1.0)
        except ValueError as error:
            raise Refusal(str(error), "decay") from error

    @abstractmethod
    def _jobs(self, catalog: Catalog) -> list[Job]:
        """One for each prompt."""

    def _job(self, catalog: Catalog, prompt: Prompt | tuple[int, ...], length: int, **options: Any) -> Job:
        names = {"temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty", "logit_bias", "seed"}
        return catalog.job(
            prompt,
            catalog.strengths(self.model, self.steering),
            Sampling(**self.model_dump(include=names, exclude_none=True)),
            max_new_tokens=None if length == -1 else length,
            decay=self.chosen_decay(),
            stops=[self.stop] if isinstance(self.stop, str) else self.stop,
            probes=self.probes,
            stop_on=self.stop_on,
            **options,
        )

    def _wanted(self) -> dict[str, Any] | None:
        return None if self.response_format is None else self.response_format.wanted()

    def _grammar(self, catalog: Catalog, schema: dict[str, Any] | None, param: str) -> Grammar | None:
        if schema is None:
            return None
        if self.stop:
            raise Refusal(f"A stop could cut the JSON that {param} asks for. Leave it out.", "stop")
        try:
            return catalog.grammars.of(schema)
        except (ValueError, ImportError) as error:
            raise Refusal(str(error), param) from error


class ChatRequest(Request):
    messages: Annotated[Many[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Length | None = None
    logprobs: bool = False
    top_logprobs: Top = 0
    tools: Many[Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: str | None = None

    def splitter(self, catalog: Catalog, job: Job) -> Splitter:
        if self._forces_a_call:
            return ForcedCall()
        if catalog.markup is None or job.grammar is not None:
            return Splitter()
        return Splitter(catalog.markup.parser(catalog.tokenizer, job.prompt, self._offered(catalog)))

    @property
    def _forces_a_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    def _offered(self, catalog: Catalog) -> list[Any] | None:
        """The tools that the model is shown."""
        shows = catalog.takes_tools and self.tool_choice != "none"
        return [tool.for_template() for tool in self.tools] if shows and self.tools else None

    def _effort(self, catalog: Catalog) -> dict[str, Any]:
        """As a variable of the chat template."""
        effort = self.model_dump(include={"reasoning_effort"}, exclude_none=True)
        try:
            refuse_unknown_variables(catalog.tokenizer, effort)
        except ValueError as error:
            message = "This model's chat template has no reasoning_effort. Leave it out."
            raise Refusal(message, "reasoning_effort") from error
        return effort

    def _jobs(self, catalog: Catalog) -> list[Job]:
        if len(lengths := {self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise Refusal("max_tokens and max_completion_tokens differ. Give one of them.", "max_tokens")
        if 0 in lengths:
            raise Refusal("max_tokens is 0, which leaves no reply.", "max_tokens")
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs is only for a request with logprobs.", "top_logprobs")
        turns, tools = [message.turn() for message in self.messages], self._offered(catalog)
        if tools and self.response_format:
            raise Refusal("A reply under a response_format cannot call tools. Set tool_choice to 'none'.", "tools")
        if self._forces_a_call:
            if tools is None:
                cause = "this model cannot call tools" if self.tools else "the request has no tools"
                raise Refusal(f"tool_choice forces a call, but {cause}.", "tool_choice")
            grammar = self._grammar(catalog, schema_of_calls(self.tools, self.tool_choice), "tool_choice")
        else:
            grammar = self._grammar(catalog, self._wanted(), "response_format")
        turns[0] |= {"tools": tools} if tools else {}
        variables = self._effort(catalog) | self.chat_template_kwargs
        job = self._job(catalog, turns, next(iter(lengths), None) or -1, template_kwargs=variables, thinks=not grammar)
        markers = catalog.markup.markers if catalog.markup else ()
        top = self.top_logprobs if self.logprobs else None
        return [replace(job, grammar=grammar, markers=markers, top_log_probs=top)]


class CompletionRequest(Request):
    prompt: str | Many[int] | Many[str] | Many[Many[int]]
    logprobs: Top | None = None
    echo: bool = False

    def _jobs(self, catalog: Catalog) -> list[Job]:
        given: Any = self.prompt
        prompts = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
        if len(prompts) * self.n > MAX_CHOICES:
            raise Refusal(f"A request may ask for {MAX_CHOICES} replies, and this asks for more. Split it.", "prompt")
        if self.max_tokens == 0 and not self.echo:
            raise Refusal("max_tokens is 0, which leaves no reply without echo.", "max_tokens")
        if self.echo and catalog.steered.steering.layout.task.has_encoder:
            raise Refusal("echo is not supported, since this model's reply does not continue its prompt.", "echo")
        grammar = self._grammar(catalog, self._wanted(), "response_format")
        length, jobs = 16 if self.max_tokens is None else self.max_tokens, []
        for prompt in prompts:
            job = self._job(catalog, prompt if isinstance(prompt, str) else tuple(prompt), length)
            echo = (prompt if isinstance(prompt, str) else str(catalog.tokenizer.decode(prompt))) if self.echo else None
            jobs.append(replace(job, grammar=grammar, top_log_probs=self.logprobs, echo=echo))
        return jobs


class ModerationRequest(Strict):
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
