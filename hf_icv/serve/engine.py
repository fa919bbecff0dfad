"""`Engine`: take jobs up to a limit, and stream their text."""

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from typing import Literal, NamedTuple, TypeAlias, TypeVar

from hf_icv.passes.generation import end_tokens
from hf_icv.serve.backends import Alone, Batched, Step, Writer, try_batching
from hf_icv.serve.catalog import Catalog
from hf_icv.serve.chances import Chance, prompt_chances
from hf_icv.serve.errors import Refusal
from hf_icv.serve.job import Job, Reading, Readings
from hf_icv.serve.transcript import Transcript

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_LARGE_BYTES = 2**15  # less is tokenized in a few hundredths of a second
_JOBS_AT_ONCE = 16  # of one request, so that it cannot crowd out the others

FinishReason: TypeAlias = Literal["stop", "length", "content_filter"]


class Piece(NamedTuple):
    text: str
    tokens: int
    """How many the reply has so far."""
    readings: Readings
    """Of the reply up to the end of this piece."""
    finish_reason: FinishReason | None = None
    chances: Sequence[Chance] = ()
    """Of the tokens since the last piece, if the job asks for them."""
    job: int = 0
    """Its number among those that are streamed together."""


class Engine:
    """It is used from one event loop."""

    def __init__(
        self, catalog: Catalog, *, max_requests: int, batching: bool = True, cache_tokens: int | None = None
    ) -> None:
        self.running = 0
        self._catalog, self._max_requests, self._ends = catalog, max_requests, end_tokens(catalog.steered)
        self._alone = Alone(catalog.steered)
        if cache_tokens is not None and cache_tokens < catalog.max_tokens:
            raise ValueError(f"--cache-tokens must hold one whole reply, which may have {catalog.max_tokens} tokens.")
        self._new_batch = partial(try_batching, catalog.steered, catalog.max_tokens, max_requests, cache_tokens)
        self._batched = self._new_batch() if batching else None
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

    async def stream(self, *jobs: Job) -> AsyncGenerator[Piece, None]:
        """An empty piece as soon as the jobs have their one place, and then their texts, as they come.

        Closing this stops the jobs and frees the place. `guard` brings that about when a client disconnects.
        """
        with self._place():
            yield Piece("", 0, dict.fromkeys(jobs[0].probes, Reading()))
            streams = [self._pieces(job, number) for number, job in enumerate(jobs)]
            async with aclosing(streams[0] if len(jobs) == 1 else _merged(streams)) as pieces:
                async for piece in pieces:
                    yield piece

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

    async def _pieces(self, job: Job, number: int) -> AsyncGenerator[Piece, None]:
        readings: Readings = dict.fromkeys(job.probes, Reading())
        count, waiting = 0, list[Chance]()
        transcript = Transcript(self._catalog.tokenizer, job.prompt if job.continues else (), job.stops, job.markers)

        def piece(text: str, reason: FinishReason | None = None) -> Piece:
            found, waiting[:] = tuple(waiting), ()
            return Piece(text, count, readings, reason, found, number)

        if job.echo is not None:
            waiting += await self._prompt_chances(job)
            yield piece(job.echo, None if job.max_new_tokens else "length")
        if not job.max_new_tokens:
            return
        async with aclosing(self._read_tokens(job)) as steps:
            async for token, readings, chances in steps:
                if any(readings[name].flagged for name in job.stop_on):
                    yield piece(transcript.finish(), "content_filter")
                    return
                count += 1
                if job.continues or token not in self._ends:  # lm-eval counts on an entry for a completion's end
                    waiting += chances
                if token not in self._ends and (text := transcript.add(token)):
                    yield piece(text)
                if transcript.stopped or token in self._ends or count == job.max_new_tokens:
                    break
        yield piece(transcript.finish(), "stop" if transcript.stopped or token in self._ends else "length")

    async def _prompt_chances(self, job: Job) -> list[Chance]:
        if job.top_log_probs is None:
            return []
        work = partial(prompt_chances, self._catalog.steered, job.prompt, job.strengths, job.top_log_probs)
        try:
            return await asyncio.get_running_loop().run_in_executor(self._other_passes, work)
        except ValueError as error:
            raise Refusal(str(error)) from error

    async def _read_tokens(self, job: Job) -> AsyncGenerator[Step, None]:
        """Each token with the readings that include it. With probes, it is held back until a pass has read it."""
        held = None
        async with aclosing(self._steps(job)) as steps:
            async for step in steps:
                if held is not None:
                    yield held._replace(readings=step.readings)
                if job.probes and step.token not in self._ends:
                    held = step
                else:
                    yield step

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
                self._batched = self._new_batch()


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


async def _merged(streams: Sequence[AsyncGenerator[Piece, None]]) -> AsyncGenerator[Piece, None]:
    """Their pieces as they come, with some of them running at a time. If one fails, all stop."""
    reports, left = asyncio.Queue[Piece | Exception | None](), iter(streams)

    async def work() -> None:
        try:
            for stream in left:
                async with aclosing(stream):
                    async for piece in stream:
                        reports.put_nowait(piece)
            reports.put_nowait(None)
        except Exception as error:
            reports.put_nowait(error)

    workers = [asyncio.create_task(work()) for _ in streams[:_JOBS_AT_ONCE]]
    try:
        for _ in workers:
            while (what := await reports.get()) is not None:
                if isinstance(what, Exception):
                    raise what
                yield what
    finally:
        for worker in workers:
            worker.cancel()
