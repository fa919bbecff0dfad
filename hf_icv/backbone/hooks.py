"""Read or edit what a model's modules compute, in the thread that asks and in no other.

`Hooks` sit idle on the modules until a thread runs an `Action` through them. Steering is one action, and a `Reader` is
another, so a reader can watch any pass or generation, steered or not.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

# torch numbers hooks without a lock. This one is reentrant, since dropped hooks take it at any time.
_LOCK = threading.RLock()
_MARKED = "_hf_icv_set_forward"


class Action:
    """What to do in a forward pass. Each method returns a replacement, or `None` to change nothing."""

    def before(self, args: Any, kwargs: Any) -> tuple[Any, ...] | None:
        """Called as the root module starts. It may replace the positional arguments."""
        return None

    def after(self, site: Any, args: Any, hidden: Tensor) -> Tensor | None:
        """Called as the module under the key `site` returns. It may replace the hidden states."""
        return None


@dataclass
class Reader(Action):
    """Calls `see(site, hidden)`, and edits nothing."""

    see: Callable[[Any, Tensor], object]

    def after(self, site: Any, args: Any, hidden: Tensor) -> None:
        self.see(site, hidden)


@dataclass
class Editor(Action):
    """Replaces each output by `change(site, args, hidden)`."""

    change: Callable[[Any, Any, Tensor], Tensor | None]

    def after(self, site: Any, args: Any, hidden: Tensor) -> Tensor | None:
        return self.change(site, args, hidden)


@dataclass
class Feeder(Action):
    """Replaces the root module's positional arguments by `change(args, kwargs)`."""

    change: Callable[[Any, Any], tuple[Any, ...] | None]

    def before(self, args: Any, kwargs: Any) -> tuple[Any, ...] | None:
        return self.change(args, kwargs)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.pauses = 0


_thread = _Thread()


class Slot(threading.local):
    """Holds each thread's action. A `ContextVar` would break `torch.compile(fullgraph=True)`."""

    def __init__(self) -> None:
        self.action: Action | None = None
        self.pauses = 0  # the thread's, when the action began

    def __reduce__(self) -> tuple[Any, ...]:
        return Slot, ()  # a copy of the model starts idle


@dataclass
class Holding:
    """A `with` block in which a slot holds an action. It can be entered again, in any thread."""

    slot: Slot
    action: Action | None

    def __enter__(self) -> None:
        slot = self.slot
        self._outer = slot.action, slot.pauses, _thread.pauses
        slot.action, slot.pauses = self.action, _thread.pauses

    def __exit__(self, *error: Any) -> None:
        self.slot.action, self.slot.pauses, _thread.pauses = self._outer


class Hooks:
    """Hooks on some modules, which are removed when this object is closed or dropped.

    Args:
        sites: The modules whose outputs an action gets, each under the key that it is told.
        root: The module whose arguments it gets.
        first: Go before other hooks, so that `output_hidden_states` and readers see what this one wrote.
    """

    def __init__(self, sites: Mapping[Any, nn.Module], root: nn.Module | None = None, *, first: bool = False) -> None:
        self.sites, self.slot, self.closed = dict(sites), Slot(), False
        with _LOCK:
            self._handles = [
                module.register_forward_hook(_After(self.slot, site), prepend=first) for site, module in sites.items()
            ]
            if root is not None:
                self._handles.append(root.register_forward_pre_hook(_Before(self.slot), with_kwargs=True))
            for module in sites.values():
                _mark(module)
        self._arm()

    def _arm(self) -> None:
        self._users = 0
        self._remove = weakref.finalize(self, _remove, self._handles, list(self.sites.values()))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_remove"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._arm()

    @contextmanager
    def running(self, action: Action | None) -> Iterator[None]:
        """Run `action` in this thread's forward passes, or nothing for `None`."""
        # A compiled graph holds its own copy of the hooks, and cannot take a lock.
        with nullcontext() if torch.compiler.is_compiling() else self._kept_attached(), Holding(self.slot, action):
            yield

    def close(self) -> None:
        """Remove the hooks as soon as the actions under way have ended."""
        with _LOCK:
            self.closed = True
            if not self._users:
                self._remove()

    @contextmanager
    def _kept_attached(self) -> Iterator[None]:
        with _LOCK:
            self._users += 1
        try:
            yield
        finally:
            with _LOCK:
                self._users -= 1
                if self.closed:
                    self.close()


@contextmanager
def hooked(action: Action, sites: Mapping[Any, nn.Module], root: nn.Module | None = None) -> Iterator[None]:
    """Run an action through hooks that last for this `with` block."""
    with closing(Hooks(sites, root)) as hooks, hooks.running(action):
        yield


@contextmanager
def paused() -> Iterator[None]:
    """Hide passes from the actions that this thread is running, such as a gate's pass in the middle of a call."""
    _thread.pauses += 1
    try:
        yield
    finally:
        _thread.pauses -= 1


def paused_around(processors: Sequence[Any]) -> list[Any]:
    """The same around logits processors, since one may run the base model, as contrastive ones do."""

    def switch(pauses: int, input_ids: Tensor, scores: Tensor) -> Tensor:
        _thread.pauses = pauses
        return scores

    return [partial(switch, _thread.pauses + 1), *processors, partial(switch, _thread.pauses)]


@dataclass
class _Before:
    slot: Slot

    def __call__(self, module: nn.Module, args: Any, kwargs: Any = None) -> Any:
        # While these hooks are half added or half removed, torch may call this in another thread without `kwargs`.
        action = self.slot.action
        if action is None or self.slot.pauses != _thread.pauses:
            return None
        changed = action.before(args, kwargs)
        return None if changed is None else (changed, kwargs)


@dataclass
class _After:
    slot: Slot
    site: Any

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        action = self.slot.action
        if action is None or self.slot.pauses != _thread.pauses:
            return None
        if not isinstance(output, tuple | list):
            return action.after(self.site, args, output)
        if (hidden := action.after(self.site, args, output[0])) is None:
            return None
        return getattr(output, "_make", type(output))((hidden, *output[1:]))  # a named tuple has `_make`


def _mark(module: nn.Module) -> None:
    """Dynamo does not guard on hooks, and would reuse the graph of an unhooked model of the same class.

    It does guard on whether `forward` is an instance attribute, so make it one.
    """
    if "forward" not in vars(module):
        vars(module).update({"forward": module.forward, _MARKED: True})


def _remove(handles: list[RemovableHandle], modules: list[nn.Module]) -> None:
    with _LOCK:
        for handle in handles:
            handle.remove()
        for module in modules:
            shared = any(isinstance(hook, _After) for hook in list(module._forward_hooks.values()))
            if not shared and vars(module).pop(_MARKED, False):
                replaced_since = getattr(module.forward, "__func__", None) is not type(module).forward
                if not replaced_since:
                    del module.forward
