"""`Workshop`: fit visitors' adapters, one at a time, beside the replies that are being written."""

import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hf_icv.backbone.hooks import Feeder, hooked
from hf_icv.evaluation.preview import preview
from hf_icv.model.generator import SteeredGenerator
from hf_icv.progress import following_progress
from hf_icv.quality import FitWarning
from hf_icv.serve.catalog import Catalog, is_far_too_long
from hf_icv.serve.errors import Refusal
from hf_icv.serve.playground.collection import Collection, Made
from hf_icv.serve.playground.fit import CHECKING, Fit, for_the_page
from hf_icv.serve.playground.pairs import Upload, pairs_in_table
from hf_icv.tokens.prompts import Prompt

log = logging.getLogger(__name__)

MOST_PAIRS = 256


class _Cancelled(BaseException):
    """Not an `Exception`, which a fit may take for a sign to try another way."""


class Workshop:
    def __init__(self, catalog: Catalog, scratch: Path, adapter_dir: Path | None = None) -> None:
        self.collection = Collection(catalog.steered, adapter_dir or scratch / "adapters", scratch / "downloads")
        self._catalog = catalog
        self._latest: tuple[Fit, threading.Thread] | None = None

    def start(self, made: Made, make: Callable[[], SteeredGenerator]) -> Fit:
        """Call `make`, one of the `from_` methods, in a thread that goes on whether or not anyone watches."""
        if self._latest is not None and not self._latest[0].ended:
            raise Refusal("Another adapter is being made, and there is room for one at a time. Try again later.")
        fit = Fit(made.name)
        self._latest = fit, threading.Thread(target=self._work, args=(fit, made, make))
        self._latest[1].start()
        return fit

    def close(self) -> None:
        """Cancel the fit, which would keep the process alive."""
        if self._latest is not None:
            fit, thread = self._latest
            fit.cancelled = True
            thread.join()

    def from_instruction(self, instruction: str) -> SteeredGenerator:
        if not instruction.strip():
            raise Refusal("Type an instruction first, such as “Talk like a pirate.”")
        self._check_length(instruction.strip(), "The instruction")
        return self._fitted(type(self._catalog.steered).from_instruction, instruction)

    def from_table(self, rows: Sequence[Sequence[Any]], quick: bool) -> SteeredGenerator:
        return self._from_pairs(pairs_in_table(rows), quick)

    def from_file(self, upload: Upload, quick: bool) -> SteeredGenerator:
        return self._from_pairs(upload.pairs(), quick)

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

    def _work(self, fit: Fit, made: Made, make: Callable[[], SteeredGenerator]) -> None:
        try:
            with suppress(_Cancelled), self._watched(fit):
                adapter = make()
                try:
                    fit.advance(CHECKING)
                    fit.judge(preview(adapter, self._catalog.tokenizer, adapter.steering_config["default"]))
                    self.collection.save(made, adapter)
                    fit.made = True
                finally:
                    adapter.unload()
        except (ValueError, OverflowError) as error:
            fit.error = for_the_page(error)
        except Exception:
            log.exception("A fit failed.")
            fit.error = "The server failed to make the adapter. Its log has the cause."
        finally:
            fit.ended = True

    @contextmanager
    def _watched(self, fit: Fit) -> Iterator[None]:
        """This thread's progress and warnings go to `fit`, and its next forward pass ends it once it is cancelled."""
        steered, thread, show = self._catalog.steered, threading.current_thread(), warnings.showwarning

        def check(*_: Any) -> None:
            if fit.cancelled and threading.current_thread() is thread:
                raise _Cancelled

        def remark(message: Warning | str, *details: Any) -> None:
            if threading.current_thread() is not thread or not isinstance(message, FitWarning):
                show(message, *details)
            elif (doubt := for_the_page(message)) not in fit.doubts:
                fit.doubts.append(doubt)

        with (
            hooked(Feeder(check), {}, steered.steering.layout.blocks(steered)[0]),
            following_progress(fit.advance),
            warnings.catch_warnings(action="always", category=FitWarning),
        ):
            warnings.showwarning = remark  # type: ignore[assignment]
            yield
