"""Progress bars, which obey `huggingface_hub`'s switch unless someone has asked to follow them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from huggingface_hub.utils.tqdm import tqdm as hub_tqdm
from tqdm import tqdm

_follower: ContextVar[Callable[[str], None] | None] = ContextVar("follower", default=None)


def progress(iterable: Iterable[Any] | None = None, **options: Any) -> Any:
    """A `tqdm` that leaves nothing behind."""
    if (follow := _follower.get()) is None:
        return hub_tqdm(iterable, leave=False, **options)
    lines = SimpleNamespace(write=lambda text: text.strip() and follow(text.strip()), flush=lambda: None)
    return tqdm(iterable, leave=False, file=lines, position=0, bar_format="{desc}: {n_fmt} of {total_fmt}", **options)


@contextmanager
def following_progress(follow: Callable[[str], None]) -> Iterator[None]:
    """Give this thread's progress to `follow` as lines of text, and print none of it."""
    token = _follower.set(follow)
    try:
        yield
    finally:
        _follower.reset(token)
