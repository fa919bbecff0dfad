"""`Catalog`: a base model with the adapters and probes that share it, and the jobs that can be asked of them."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePath
from typing import Any, Self

from hf_icv.adapter.adapters import BASE, is_adapter_name
from hf_icv.adapter.storage import is_probe, read_adapter
from hf_icv.backbone.core import Model, unwrap, vocabulary_size
from hf_icv.backbone.identity import Base, check_same_model, describe, is_hub_id
from hf_icv.model.generator import SteeredGenerator
from hf_icv.model.kinds import kind_of
from hf_icv.passes.generation import end_tokens
from hf_icv.probes.base import BaseProbe, load_probe
from hf_icv.probes.concept.probe import ConceptProbe
from hf_icv.runtime.decay import LambdaDecay
from hf_icv.serve.errors import Refusal
from hf_icv.serve.grammar import Grammars
from hf_icv.serve.job import Job, Sampling
from hf_icv.serve.marks import Markup
from hf_icv.store.fetch import Source
from hf_icv.store.loading import load_base, load_model
from hf_icv.tokens.chat import has_chat_template, render, renders_text, text_tokenizer
from hf_icv.tokens.encoding import answer_opening
from hf_icv.tokens.prompts import Prompt, as_turns, question_of
from hf_icv.tokens.tokenizing import Tokenizer, tokenize

MAX_STRENGTH = 100.0
_DEFAULT_TOKENS = 4096

_CUT_TOKENS = 1024  # A cut can break one token of 256 characters into as many as its bytes.
_CHARACTERS_A_TOKEN = 6  # a little more than in prose, for which the first try then suffices
_LOOK_AHEAD = 256
_LEAST_GROWTH, _MOST_GROWTH = 2, 16  # the least keeps the tries few, whatever the text


@dataclass
class Catalog:
    steered: SteeredGenerator
    tokenizer: Tokenizer
    max_tokens: int
    """The most that a prompt and its reply may have together."""
    adapters: list[str] = field(default_factory=list)
    """Those that anyone may know of. A visitor's own has a name that only they know."""
    probes: dict[str, BaseProbe[Any]] = field(default_factory=dict)
    stop_on: Sequence[str] = ()
    """The concept probes that end every reply in which they fire, whatever a request says."""

    @classmethod
    def of(cls, model: Model, tokenizer: Tokenizer, max_tokens: int | None = None, blocks: str | None = None) -> Self:
        """With no adapters yet."""
        if not issubclass(kind := kind_of(model), SteeredGenerator):
            raise ValueError(f"The base is a {type(unwrap(model)).__name__}, which writes no text. Use it from Python.")
        if unwrap(model).generation_config.watermarking_config is not None:
            raise ValueError(
                "The model's generation config has a watermarking_config, which transformers applies only after each "
                "token has been picked here. Serve a copy of the model without it, or call generate from Python."
            )
        steered = kind.without_adapters(model, blocks)
        context = steered.steering.layout.context
        if max_tokens is not None and max_tokens > (context or math.inf):
            raise ValueError(f"--max-tokens is {max_tokens}, but the model's context holds {context}.")
        return cls(steered, text_tokenizer(tokenizer), max_tokens or min(context or 2**31, _DEFAULT_TOKENS))

    @classmethod
    def load(
        cls,
        ids: Sequence[str],
        model: str | None,
        device: str,
        dtype: str,
        max_tokens: int | None = None,
        *,
        allow_other_model: bool = False,
        stop_on: Sequence[str] = (),
    ) -> Self:
        """Each id may be `NAME=ID`. The base is `model`, or else the one that they all name."""
        sources = _named(ids)
        probes = {name: load_probe(source) for name, source in sources.items() if is_probe(source)}
        if unknown := [name for name in stop_on if not isinstance(probes.get(name), ConceptProbe)]:
            raise ValueError(f"--stop-on names {unknown[0]!r}, which is not among the concept probes that are served.")
        adapters = {name: read_adapter(source) for name, source in sources.items() if name not in probes}
        bases = {name: probes[name].stored if name in probes else adapters[name][0].base() for name in sources}
        if not bases:
            if model is None:
                raise ValueError("Name an adapter, or a base model with --model.")
            return cls.of(*load_model(model, None, device, dtype)[:2], max_tokens)
        first = next(iter(bases))
        if model is None:
            _check_shared(bases)
        base, tokenizer = load_base(bases[first], sources[first], model, device, dtype)
        catalog = cls.of(base, tokenizer, max_tokens, bases[first].blocks)
        for name, (config, intervention) in adapters.items():
            config.allow_other_model = allow_other_model
            catalog.steered.add_adapter(name, config, intervention)
        for probe in probes.values():
            probe.allow_other_model = allow_other_model
            check_same_model(probe.stored, catalog.base, "probe", allow_other=allow_other_model)
        return replace(catalog, adapters=list(adapters), probes=probes, stop_on=stop_on)

    @property
    def base(self) -> Base:
        return describe(self.steered.base_model, self.steered.steering.layout)

    @property
    def base_id(self) -> str | None:
        """Its name on the Hub. A path on this machine is nobody's business."""
        name = unwrap(self.steered).name_or_path
        return name if is_hub_id(name) else None

    @property
    def concepts(self) -> dict[str, ConceptProbe]:
        return {name: probe for name, probe in self.probes.items() if isinstance(probe, ConceptProbe)}

    @property
    def chats(self) -> bool:
        return has_chat_template(self.tokenizer)

    @cached_property
    def markup(self) -> Markup | None:
        return Markup.of(self.tokenizer, unwrap(self.steered).config.model_type)

    @property
    def takes_tools(self) -> bool:
        return self.markup is not None and self.markup.takes_tools(self.tokenizer)

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer, vocabulary_size(self.steered), end_tokens(self.steered))

    def is_base(self, model: str) -> bool:
        return model == BASE or (model not in self.steered.steering_config and model == self.base_id)

    def strengths(self, model: str, steering: float | Mapping[str, float] | None) -> dict[str, float]:
        """From a request's `model` and `steering`. A mapping names all the adapters that act, whatever `model` is."""
        known = self.steered.steering_config
        if not self.is_base(model) and model not in known:
            message = f"There is no model {model!r}. Choose from {[*self.adapters, BASE]}."
            raise Refusal(message, "model", "model_not_found", 404)
        if isinstance(steering, Mapping):
            strengths = dict(steering)
        elif not self.is_base(model):
            strengths = {model: 1.0 if steering is None else steering}
        elif steering:
            raise Refusal(f"{BASE} has no adapter for a strength to act on. Name one as the model.", "steering")
        else:
            strengths = {}
        for name, strength in strengths.items():
            if name not in known:
                raise Refusal(f"There is no adapter {name!r}. Choose from {self.adapters}.", "steering")
            if not abs(strength) <= MAX_STRENGTH:
                raise Refusal(f"A strength lies within ±{MAX_STRENGTH:g}, and 1 is usual, not {strength}.", "steering")
        return strengths

    def job(
        self,
        prompt: Prompt | tuple[int, ...],
        strengths: Mapping[str, float],
        sampling: Sampling,
        *,
        max_new_tokens: int | None = None,
        decay: LambdaDecay | None = None,
        stops: Sequence[str] = (),
        probes: Sequence[str] = (),
        stop_on: Sequence[str] = (),
        template_kwargs: Mapping[str, Any] | None = None,
        thinks: bool = True,
    ) -> Job:
        """A string or tokens are continued, and messages are answered. The reply is cut to what the limit leaves.

        Unless it `thinks`, a reasoning model goes straight to its answer.
        """
        for where, names in (("probes", probes), ("stop_on", stop_on)):
            if (name := next((name for name in names if name not in self.concepts), None)) is not None:
                raise Refusal(f"There is no concept probe {name[:64]!r}. Choose from {list(self.concepts)}.", where)
        continues = isinstance(prompt, str | tuple)
        param = "prompt" if continues else "messages"
        core, task = unwrap(self.steered), self.steered.steering.layout.task
        # Those of every adapter, so that the base is asked just as they are. Where they differ, the acting ones win.
        variables = [self.steered.steering_config[name].chat_template_kwargs for name in (*self.adapters, *strengths)]
        try:
            tokenizer = text_tokenizer(self.tokenizer, *variables, asked=template_kwargs)
        except ValueError as error:
            raise Refusal(str(error), "chat_template_kwargs") from error
        try:
            if isinstance(prompt, tuple):
                ids = prompt
            elif is_far_too_long(tokenizer, prompt, self.max_tokens):
                ids = None
            else:
                ids = task.encode_prompt(tokenizer, prompt, chat=False)  # a string is continued as it is
                ids += () if thinks or task.has_encoder else answer_opening(tokenizer, prompt, chat=False)
        except ValueError as error:
            raise Refusal(str(error), param) from error
        if ids is None or len(ids) + (max_new_tokens != 0) > self.max_tokens:
            count = f"more than {self.max_tokens}" if ids is None else len(ids)
            raise Refusal(
                f"The prompt has {count} tokens, but the limit for it and its reply together is {self.max_tokens}. "
                "Shorten it.",
                param,
                "context_length_exceeded",
            )
        if not ids:
            raise Refusal("The prompt is empty.", param)
        vocabulary = vocabulary_size(self.steered)
        for where, tokens in ((param, ids), ("logit_bias", sampling.logit_bias)):
            if (odd := next((token for token in tokens if not 0 <= token < vocabulary), None)) is not None:
                raise Refusal(f"The token {odd} is outside the model's vocabulary of {vocabulary}.", where)
        sampling = replace(sampling, repetition_penalty=float(core.generation_config.repetition_penalty or 1))
        length = min(self.max_tokens if max_new_tokens is None else max_new_tokens, self.max_tokens - len(ids))
        stopping = {*stop_on, *self.stop_on}
        reading = {name: probe for name, probe in self.concepts.items() if name in probes or name in stopping}
        return Job(
            ids, length, strengths, decay, sampling, stops, continues and not task.has_encoder, reading, stopping
        )


def is_far_too_long(tokenizer: Tokenizer, prompt: Prompt, limit: int) -> bool:
    """Whether a start of the prompt has well over `limit` tokens. One that passes may still be too long.

    To tokenize all of it would take a second for each megabyte.
    """
    most = limit + _CUT_TOKENS
    size = most * _CHARACTERS_A_TOKEN
    if sum(len(str(value)) for turn in as_turns(prompt) for value in turn.values()) <= size:
        return False
    text = _as_tokenized(tokenizer, prompt)
    while size < len(text):
        # A token such as <mask> swallows all the spaces before it, so the start must show what ends a run of them.
        start = text[:size] + text[size:].lstrip()[:_LOOK_AHEAD]
        if (count := len(tokenize(tokenizer, [start], special=False)[0].ids)) > most:
            return True
        # Go a little past where this rate reaches the limit, but not to the very end on the word of a sparse start.
        size = round(size * min(max(1.1 * most / (count or 1), _LEAST_GROWTH), _MOST_GROWTH))
    return False


def _as_tokenized(tokenizer: Tokenizer, prompt: Prompt) -> str:
    """A template may leave much out, such as the spaces around a message or the thoughts in an earlier reply."""
    if isinstance(prompt, str):
        return prompt
    if renders_text(tokenizer):
        return render(tokenizer, prompt, add_generation_prompt=True)
    return "".join(question_of([turn]).strip() for turn in prompt)


def _named(ids: Sequence[str]) -> dict[str, Source]:
    sources = {}
    for given in ids:
        named = re.fullmatch(r"(\w[\w-]*)=(.+)", given)
        location = named[2] if named else given
        name = named[1] if named else PurePath(location).name
        if not is_adapter_name(name):
            raise ValueError(f"{name!r} cannot name an adapter. Give it a name of letters, as in NAME={location}.")
        if name in sources:
            raise ValueError(f"Two are called {name!r}. Give one another name, as in NAME={location}.")
        sources[name] = Source(location)
    return sources


def _check_shared(bases: Mapping[str, Base]) -> None:
    places = {name: (base.base_model_name_or_path, base.lora_name_or_path) for name, base in bases.items()}
    if len(set(places.values())) > 1:
        listed = ", ".join(f"{name} is for {' with '.join(filter(None, place))}" for name, place in places.items())
        raise ValueError(f"They must share a base model, but {listed}. If those are the same, name it with --model.")
