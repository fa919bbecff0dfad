"""`Reply`: the pieces of a request's jobs, in the shapes that OpenAI gives them."""

import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from hf_icv.serve.catalog import Catalog
from hf_icv.serve.chances import Chance, for_chat, for_completion
from hf_icv.serve.engine import Piece
from hf_icv.serve.job import Job
from hf_icv.serve.marks import CALLS, CONTENT, THOUGHT
from hf_icv.serve.parts import Part, Splitter
from hf_icv.serve.schema import ChatRequest, Request
from hf_icv.serve.transcript import Transcript


@dataclass
class _Choice:
    """What one job has written."""

    splitter: Splitter
    spelt: Transcript
    """Of the tokens that have log-probabilities, to find their places in the text."""
    last: Piece | None = None
    parts: list[Part] = field(default_factory=list)
    chances: list[Chance] = field(default_factory=list)
    calls: int = 0
    offset: int = 0
    """Of the next token, in the text."""


class Reply:
    """Give it each piece by `add` and then ask for the `whole`, or take the `chunks` of each."""

    def __init__(self, catalog: Catalog, request: Request, jobs: Sequence[Job]) -> None:
        self._tokenizer, self._chat = catalog.tokenizer, isinstance(request, ChatRequest)
        self._with_chances = jobs[0].top_log_probs is not None
        self._one_call = isinstance(request, ChatRequest) and not request.parallel_tool_calls
        special = catalog.tokenizer.all_special_ids if self._with_chances else ()
        self._choices = [
            _Choice(request.splitter(catalog, job), Transcript(catalog.tokenizer, (), (), special)) for job in jobs
        ]
        self._prompt_tokens = sum(len(job.prompt) for job in jobs) // request.n
        self._shown_probes = dict.fromkeys([*request.probes, *request.stop_on])
        self._with_usage = request.stream_options is not None and request.stream_options.include_usage
        chat_object = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if self._chat else "text_completion",
            "created": int(time.time()),
            "model": request.model,
        }

    def add(self, piece: Piece) -> None:
        choice = self._choices[piece.job]
        choice.parts += self._split(piece)
        choice.chances += piece.chances

    def whole(self) -> dict[str, Any]:
        def said(choice: _Choice) -> dict[str, Any]:
            found = _joined(choice.parts, None)
            if not self._chat:
                return {"text": found.get(CONTENT, "")}
            return {"message": {"role": "assistant", CONTENT: None if choice.calls else "", "refusal": None} | found}

        choices = [self._choice(said(each), each.last, each.chances) for each in self._choices if each.last]
        return self._head | {"choices": choices, "usage": self._usage()}

    def chunks(self, piece: Piece) -> Iterator[dict[str, Any]]:
        choice = self._choices[piece.job]
        if choice.last is None and self._chat:
            yield self._chunk({"role": "assistant", CONTENT: ""}, piece._replace(finish_reason=None), ())
        earlier = choice.calls
        if (parts := self._split(piece)) or piece.chances:
            yield self._chunk(_joined(parts, earlier), piece._replace(finish_reason=None), piece.chances)
        if piece.finish_reason is not None:
            yield self._chunk({}, piece, ())

    def last_chunks(self) -> list[dict[str, Any]]:
        return [self._head | {"choices": [], "usage": self._usage()}] if self._with_usage else []

    def _split(self, piece: Piece) -> list[Part]:
        choice, kept = self._choices[piece.job], []
        for part in choice.splitter.feed(piece.text, last=piece.finish_reason is not None):
            if part.text and not (part.field == CALLS and choice.calls and self._one_call):
                kept.append(part)
                choice.calls += part.field == CALLS
        choice.last = piece
        return kept

    def _chunk(self, delta: dict[str, Any], piece: Piece, chances: Sequence[Chance]) -> dict[str, Any]:
        choice = self._choice({"delta": delta} if self._chat else {"text": delta.get(CONTENT, "")}, piece, chances)
        return self._head | {"choices": [choice]} | ({"usage": None} if self._with_usage else {})

    def _choice(self, said: dict[str, Any], piece: Piece, chances: Sequence[Chance]) -> dict[str, Any]:
        own, log_probs = self._choices[piece.job], None
        if self._with_chances and self._chat:
            log_probs = for_chat(self._tokenizer, chances)
        elif self._with_chances:
            *offsets, own.offset = accumulate((len(own.spelt.add(each.token)) for each in chances), initial=own.offset)
            log_probs = for_completion(self._tokenizer, chances, offsets)
        reason = "tool_calls" if own.calls and piece.finish_reason == "stop" else piece.finish_reason
        choice = {"index": piece.job, **said, "logprobs": log_probs, "finish_reason": reason}
        if found := {name: piece.readings[name] for name in self._shown_probes}:
            choice["probes"] = {name: {"score": each.score, "flagged": each.flagged} for name, each in found.items()}
        return choice

    def _usage(self) -> dict[str, int]:
        prompt, written = self._prompt_tokens, sum(each.last.tokens for each in self._choices if each.last)
        return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}


def _joined(parts: Sequence[Part], earlier_calls: int | None) -> dict[str, Any]:
    """As a message, or with the number of `earlier_calls` as a stream's delta."""
    found: dict[str, Any] = {
        name: "".join(part.text for part in parts if part.field == name) for name in (CONTENT, THOUGHT)
    }
    found[CALLS] = [
        ({} if earlier_calls is None else {"index": index})
        # Mistral's templates take back only an id of nine characters.
        | {"id": uuid.uuid4().hex[:9], "type": "function", "function": {"name": part.name, "arguments": part.text}}
        for index, part in enumerate((part for part in parts if part.field == CALLS), start=earlier_calls or 0)
    ]
    return {name: value for name, value in found.items() if value}
