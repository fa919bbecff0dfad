"""`Workshop`: fit visitors' adapters, one at a time, beside the replies that are being written."""

import asyncio
import secrets
import shutil
import threading
import warnings
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hf_icv.backbone.hooks import Feeder, hooked
from hf_icv.data.pairs import read_pairs
from hf_icv.evaluation.preview import preview, verdict
from hf_icv.model.generator import SteeredGenerator
from hf_icv.progress import following_progress
from hf_icv.serve.catalog import Catalog, is_far_too_long
from hf_icv.serve.errors import Refusal
from hf_icv.tokens.prompts import Prompt

FOLDER = "my-adapter"
MOST_PAIRS = 256
_REFRESH_SECONDS = 0.3


class _Cancelled(BaseException):
    """Not an `Exception`, which a fit may take for a sign to try another way."""


@dataclass
class Fit:
    """One attempt at an adapter, as its visitor sees it."""

    progress: str = "Starting"
    remarks: list[str] = field(default_factory=list)
    cancelled: bool = False
    name: str | None = None
    """Of the finished adapter. It cannot be guessed, so that only its maker can use it."""


class Workshop:
    def __init__(self, catalog: Catalog, folder: Path, kept: int = 32) -> None:
        """The last `kept` adapters that were made stay in the catalog."""
        self._catalog, self._folder, self._kept = catalog, folder, kept
        self._made: deque[str] = deque()
        self._in_use = threading.Lock()

    def archive(self, name: str) -> Path:
        return self._folder / name / f"{FOLDER}.zip"

    async def run(self, fit: Fit, make: Callable[[], SteeredGenerator]) -> AsyncGenerator[None, None]:
        """Call `make`, one of the `from_` methods, in a thread. It yields meanwhile, and closing it cancels the fit."""
        working = asyncio.ensure_future(asyncio.to_thread(self._work, fit, make))
        try:
            while (await asyncio.wait([working], timeout=_REFRESH_SECONDS))[1]:
                yield
            working.result()
        finally:
            fit.cancelled |= not working.done()

    def from_instruction(self, instruction: str) -> SteeredGenerator:
        self._check_length(instruction.strip(), "The instruction")
        return self._fitted(type(self._catalog.steered).from_instruction, instruction)

    def from_table(self, rows: Sequence[Sequence[Any]], quick: bool) -> SteeredGenerator:
        return self._from_pairs(_pairs_in_table(rows), quick)

    def from_file(self, path: str | None, quick: bool) -> SteeredGenerator:
        return self._from_pairs(_pairs_in_file(path), quick)

    def _from_pairs(self, pairs: list[tuple[Any, ...]], quick: bool) -> SteeredGenerator:
        if len(pairs) > MOST_PAIRS:
            raise Refusal(f"There are {len(pairs)} pairs, and the limit here is {MOST_PAIRS}. A dozen are enough.")
        for number, pair in enumerate(pairs, 1):
            for text in pair:
                self._check_length(text.strip() if isinstance(text, str) else text, f"Pair {number}")
        return self._fitted(type(self._catalog.steered).from_demonstrations, pairs, method="mean" if quick else None)

    def _check_length(self, text: Prompt, what: str) -> None:
        """The fit would refuse it too, but only after tokenizing it whole, perhaps with each practice prompt."""
        context = self._catalog.steered.steering.layout.context
        if context is not None and is_far_too_long(self._catalog.tokenizer, text, context):
            raise Refusal(f"{what} has more than the {context} tokens that the model's context holds. Shorten it.")

    def _fitted(self, constructor: Callable[..., SteeredGenerator], given: Any, **options: Any) -> SteeredGenerator:
        catalog = self._catalog
        return constructor(catalog.steered.base_model, catalog.tokenizer, given, blocks=catalog.base.blocks, **options)

    def _work(self, fit: Fit, make: Callable[[], SteeredGenerator]) -> None:
        if not self._in_use.acquire(blocking=False):
            raise Refusal("Another adapter is being made, and there is room for one at a time. Try again later.")
        try:
            with suppress(_Cancelled), self._watched(fit):
                made = make()
                try:
                    self._finish(fit, made)
                finally:
                    made.unload()
        finally:
            self._in_use.release()

    def _finish(self, fit: Fit, made: SteeredGenerator) -> None:
        config, name = made.steering_config["default"], f"yours-{secrets.token_hex(12)}"
        if config.recipe is not None and config.recipe.chat:
            fit.progress = "Checking that it keeps its answers"
            fit.remarks.append(verdict(preview(made, self._catalog.tokenizer, config)))
        folder = self._folder / name
        made.save_pretrained(folder / FOLDER)
        shutil.make_archive(str(folder / FOLDER), "zip", folder, FOLDER)
        self._catalog.steered.load_adapter(folder / FOLDER, name)
        shutil.rmtree(folder / FOLDER)
        self._made.append(name)
        fit.name = name
        if len(self._made) > self._kept:  # Its archive stays, so that its maker can still download it.
            self._catalog.steered.delete_adapter(self._made.popleft())

    @contextmanager
    def _watched(self, fit: Fit) -> Iterator[None]:
        """This thread's progress and warnings go to `fit`, and its next forward pass ends it once it is cancelled."""
        steered, thread, show = self._catalog.steered, threading.current_thread(), warnings.showwarning

        def check(*_: Any) -> None:
            if fit.cancelled and threading.current_thread() is thread:
                raise _Cancelled

        def remark(message: Warning | str, *details: Any) -> None:
            if threading.current_thread() is not thread:
                show(message, *details)
            elif str(message) not in fit.remarks:
                fit.remarks.append(str(message))

        with (
            hooked(Feeder(check), {}, steered.steering.layout.blocks(steered)[0]),
            following_progress(lambda line: setattr(fit, "progress", line)),
            warnings.catch_warnings(action="always", category=UserWarning),
        ):
            warnings.showwarning = remark  # type: ignore[assignment]
            yield


def _pairs_in_table(rows: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
    """Each row is a prompt, a source and a target. Empty rows are skipped, and the prompts may all be left out."""
    cells = {number: ["" if cell is None else str(cell).strip() for cell in row] for number, row in enumerate(rows, 1)}
    filled = {number: row for number, row in cells.items() if any(row)}
    if not filled:
        raise Refusal("The table is empty. Fill in a few rows: a dozen work well.")
    first = 0 if any(row[0] for row in filled.values()) else 1
    for number, row in filled.items():
        if len(row) != 3:
            raise Refusal("The table needs its three columns, and no more.")
        if not all(row[first:]):
            raise Refusal(f"Row {number} has an empty cell. Fill it in, or empty the whole row.")
    return [tuple(row[first:]) for row in filled.values()]


def _pairs_in_file(path: str | None) -> list[tuple[Any, ...]]:
    if path is None:
        raise Refusal("Choose a file first.")
    try:
        return read_pairs(path)
    except (ValueError, OSError, ImportError) as error:
        raise Refusal(str(error).replace(path, Path(path).name)) from error
