"""`Engine`: take jobs up to a limit, and stream their text."""

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager, suppress
from typing import Literal, NamedTuple, TypeVar

from hf_icv.passes.generation import end_tokens
from hf_icv.serve.backends import Alone, Batched, Step, Writer, try_batching
from hf_icv.serve.catalog import Catalog
from hf_icv.serve.errors import Refusal
from hf_icv.serve.job import Job, Reading, Readings
from hf_icv.tokens.tokenizing import Tokenizer

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_LARGE_BYTES = 2**15  # less is tokenized in a few hundredths of a second
_CONTEXT = 4  # tokens, since some tokenizers drop the space before the first
_PARTIAL = "\N{REPLACEMENT CHARACTER}"


class Piece(NamedTuple):
    text: str
    tokens: int
    """How many the reply has so far."""
    readings: Readings
    """Of the reply up to the end of this piece."""
    finish_reason: Literal["stop", "length", "content_filter"] | None = None


class Engine:
    """It is used from one event loop."""

    def __init__(
        self, catalog: Catalog, *, max_requests: int, batching: bool = True, cache_tokens: int | None = None
    ) -> None:
        self.running = 0
        self._catalog, self._max_requests, self._ends = catalog, max_requests, end_tokens(catalog.steered)
        self._alone = Alone(catalog.steered)
        self._batched = try_batching(catalog.steered, catalog.max_tokens) if batching else None
        self._large_requests, self._other_passes = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._restarting = threading.Lock()
        self._closing = False

    @property
    def batching(self) -> bool:
        return self._batched is not None

    async def prepare(self, read: Callable[[bytes], _Result], body: bytes) -> _Result:
        """Parse and tokenize a request, which has a place meanwhile. Large ones take turns, and hold up no others."""
        with self._place():
            threads = self._large_requests if len(body) > _LARGE_BYTES else None
            return await asyncio.get_running_loop().run_in_executor(threads, read, body)

    async def stream(self, job: Job) -> AsyncGenerator[Piece, None]:
        """An empty piece as soon as the job has a place, and then its text.

        Closing this stops the job and frees its place. `guard` brings that about when a client disconnects.
        """
        with self._place():
            yield Piece("", 0, dict.fromkeys(job.probes, Reading()))
            transcript, count = Transcript(self._catalog.tokenizer, job.prompt if job.continues else (), job.stops), 0
            async with aclosing(self._read_tokens(job)) as tokens:
                async for token, readings in tokens:
                    if any(readings[name].flagged for name in job.stop_on):
                        yield Piece(transcript.finish(), count, readings, "content_filter")
                        return
                    count += 1
                    if token not in self._ends and (text := transcript.add(token)):
                        yield Piece(text, count, readings)
                    if transcript.stopped or token in self._ends or count == job.max_new_tokens:
                        break
            rest = transcript.finish()
            yield Piece(rest, count, readings, "stop" if transcript.stopped or token in self._ends else "length")

    async def compute(self, work: Callable[[], _Result]) -> _Result:
        """Run passes of the model that write no reply. They have a place meanwhile, and take turns."""
        with self._place():
            return await asyncio.get_running_loop().run_in_executor(self._other_passes, work)

    async def drain(self, give_up: Callable[[], bool]) -> None:
        """Take no more jobs, and wait for those under way."""
        self._closing = True
        while self.running and not give_up():
            await asyncio.sleep(0.05)

    def close(self) -> None:
        self._large_requests.shutdown(cancel_futures=True)
        self._other_passes.shutdown(cancel_futures=True)
        self._alone.close()
        with self._restarting:
            if self._batched is not None:
                self._batched.close()

    @contextmanager
    def _place(self) -> Iterator[None]:
        if self._closing:
            raise Refusal("The server is shutting down.", status=503)
        if self.running >= self._max_requests:
            message = f"The queue is full: {self._max_requests} replies are running or waiting. Try again shortly."
            raise Refusal(message, code="queue_full", status=429)
        self.running += 1
        try:
            yield
        finally:
            self.running -= 1

    async def _read_tokens(self, job: Job) -> AsyncGenerator[tuple[int, Readings], None]:
        """Each token with the readings that include it. With probes, it is held back until a pass has read it."""
        held = None
        async with aclosing(self._steps(job)) as steps:
            async for token, before in steps:
                if held is not None:
                    yield held, before
                if job.probes and token not in self._ends:
                    held = token
                else:
                    yield token, before

    async def _steps(self, job: Job) -> AsyncGenerator[Step, None]:
        """A batch fails as a whole, so its jobs are finished alone, where only the one to blame fails."""
        given: list[int] = []
        if (batched := await self._working_batch()) is not None:
            try:
                async with aclosing(_run(batched, job)) as steps:
                    async for step in steps:
                        given.append(step.token)
                        yield step
            except Exception as error:
                log.warning("A reply failed in its batch, and is run again alone: %s", error)
        try:
            async with aclosing(_run(self._alone, job, given)) as steps:
                async for step in steps:
                    yield step
        except (OverflowError, ValueError) as error:
            raise Refusal(str(error)) from error

    async def _working_batch(self) -> Batched | None:
        if self._batched is not None and not self._batched.running:
            await asyncio.to_thread(self._restart)
        return self._batched

    def _restart(self) -> None:
        """In a thread, which finishes and keeps the new batch even if the request that began it is cancelled."""
        with self._restarting:
            if self._batched is not None and not self._batched.running:
                self._batched.close()
                self._batched = try_batching(self._catalog.steered, self._catalog.max_tokens)


async def _run(backend: Alone | Batched, job: Job, begun: Sequence[int] = ()) -> AsyncGenerator[Step, None]:
    """The tokens after `begun`, until it is closed."""
    loop, reports = asyncio.get_running_loop(), asyncio.Queue[Step | Exception]()

    def report(what: Step | Exception) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(reports.put_nowait, what)

    def cancel_once_started(starting: asyncio.Future[Callable[[], object]]) -> None:
        cancel = starting.result()
        cancel()

    writer = Writer(job, report, begun)
    started = loop.run_in_executor(None, backend.start, writer)
    try:
        while not isinstance(what := await reports.get(), Exception):
            yield what
        raise what
    finally:
        writer.ended = True
        started.add_done_callback(cancel_once_started)


class Transcript:
    """Turns tokens into text, and gives out only what is sure: not half a character, nor the start of a stop string.

    Tokenizers' `DecodeStream` raises on a stray byte, repeats a prompt that ends within a character, and needs a
    tokenizer in Rust, which ByT5 and Marian lack.
    """

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int], stops: Sequence[str]) -> None:
        self.stopped = False
        self._tokenizer, self._stops = tokenizer, stops
        self._decoded, self._waiting = self._context(before), list[int]()
        self._held = ""

    def add(self, token: int) -> str:
        self._waiting.append(token)
        text = self._new_text(self._waiting)
        if text.endswith(_PARTIAL) and (len(self._waiting) < _CONTEXT or self._is_advancing(text)):
            return ""
        self._decoded, self._waiting = self._context([*self._decoded, *self._waiting]), []
        return self._release(text, more_to_come=True)

    def finish(self) -> str:
        return "" if self.stopped else self._release(self._new_text(self._waiting), more_to_come=False)

    def _new_text(self, tokens: list[int]) -> str:
        return self._decode(self._decoded + tokens)[len(self._decode(self._decoded)) :]

    def _is_advancing(self, text: str) -> bool:
        """Whether the last few tokens completed a character. If they did not, their bytes are not text."""
        return text.rstrip(_PARTIAL) != self._new_text(self._waiting[: 1 - _CONTEXT]).rstrip(_PARTIAL)

    def _context(self, ids: Sequence[int]) -> list[int]:
        """The last few, from the start of a character, since one cut byte can spoil all the bytes that follow it."""
        tails = [list(ids[-length:]) for length in range(2 * _CONTEXT, _CONTEXT - 1, -1)]
        return next((tail for tail in tails if not self._decode(tail).startswith(_PARTIAL)), tails[0])

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _release(self, text: str, *, more_to_come: bool) -> str:
        text = self._held + text
        if found := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        open_ends = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops))
        sure = next(open_ends, len(text)) if more_to_come else len(text)
        self._held = text[sure:]
        return text[:sure]
