"""Progress bars, which obey `huggingface_hub`'s switch unless someone has asked to follow them."""

import io
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Any

from huggingface_hub.utils.tqdm import tqdm as hub_tqdm
from tqdm import tqdm

_LOG_SECONDS = 10

_follower: ContextVar[Callable[[str], None] | None] = ContextVar("follower", default=None)


def progress(iterable: Iterable[Any] | None = None, **options: Any) -> Any:
    """A `tqdm` that leaves nothing behind in a terminal. In a log, it is a line at the start and then now and again.

    With no `desc`, it shows nothing.
    """
    if options.get("desc") is None:
        return tqdm(iterable, disable=True)
    counted = iterable is not None or "total" in options
    if (follow := _follower.get()) is not None:
        return tqdm(iterable, **_as_lines(follow, counted), **options)
    if isinstance(sys.stderr, io.TextIOWrapper) and not sys.stderr.isatty():  # a notebook's is of another class
        return hub_tqdm(
            iterable, mininterval=_LOG_SECONDS, **_as_lines(partial(print, file=sys.stderr), counted), **options
        )
    return hub_tqdm(iterable, leave=False, **options)


def _as_lines(take: Callable[[str], None], counted: bool) -> dict[str, Any]:

    def write(text: str) -> None:
        if text.strip():
            take(text.strip())

    lines = SimpleNamespace(write=write, flush=lambda: None)
    form = "{desc}: {n_fmt} of {total_fmt}" if counted else "{desc}: {n_fmt}"
    return {"leave": False, "file": lines, "position": 0, "bar_format": form}


@contextmanager
def following_progress(follow: Callable[[str], None]) -> Iterator[None]:
    """Give this thread's progress to `follow` as lines of text, and print none of it."""
    token = _follower.set(follow)
    try:
        yield
    finally:
        _follower.reset(token)
