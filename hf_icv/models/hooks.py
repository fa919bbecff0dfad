"""Passing hooks, which act in the thread that added them and leave other threads' passes alone."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

Key = TypeVar("Key")

# torch numbers hooks without a lock. This one is reentrant, since a dropped wrapper takes it at any time.
HOOKS_LOCK = threading.RLock()


class _Scope(threading.local):
    """A hook acts only in the scope that it was added in. Each thread has its own."""

    def __init__(self) -> None:
        self.current = object()


_scope = _Scope()


@contextmanager
def unwatched() -> Iterator[None]:
    """Run passes that the hooks added so far do not see, such as one in the middle of a pass that they are for."""
    outer, _scope.current = _scope.current, object()
    try:
        yield
    finally:
        _scope.current = outer


def hidden_of(output: Any) -> Any:
    """The hidden states in a module's output, which is a tensor or a sequence that starts with one."""
    return output[0] if isinstance(output, tuple | list) else output


def with_hidden(output: Any, hidden: Tensor) -> Any:
    """`output` with its hidden states replaced, in the same kind of container."""
    if isinstance(output, Tensor):
        return hidden
    if hasattr(output, "_make"):  # a named tuple
        return output._make((hidden, *output[1:]))
    return type(output)((hidden, *output[1:]))


@contextmanager
def watching(modules: Mapping[Key, nn.Module], see: Callable[[Key, Any], Tensor | None]) -> Iterator[None]:
    """Call `see(key, hidden)` whenever one of the modules returns. A tensor from it replaces `hidden`."""
    scope = _scope.current

    def hook(key: Key, module: nn.Module, args: Any, output: Any) -> Any:
        hidden = see(key, hidden_of(output)) if _scope.current is scope else None
        return None if hidden is None else with_hidden(output, hidden)

    with ExitStack() as stack:
        with HOOKS_LOCK:
            for key, module in modules.items():
                stack.enter_context(module.register_forward_hook(partial(hook, key)))
        yield


@contextmanager
def watching_calls(module: nn.Module, see: Callable[[Any, Any], None]) -> Iterator[None]:
    """Call `see(args, kwargs)` before each forward pass of the module."""
    scope = _scope.current

    def see_own(args: Any, kwargs: Any) -> None:
        if _scope.current is scope:
            see(args, kwargs)

    with before_forward(module, see_own):
        yield


def before_forward(module: nn.Module, see: Callable[[Any, Any], None]) -> RemovableHandle:
    """Add a pre-hook that calls `see(args, kwargs)`, and is safe to add and remove while other threads run."""
    with HOOKS_LOCK:
        return module.register_forward_pre_hook(partial(_pass_arguments, see), with_kwargs=True)


def _pass_arguments(see: Callable[[Any, Any], None], module: nn.Module, args: Any, kwargs: Any = None) -> None:
    # torch keeps the hook and its wish for keywords in two places. A pass in another thread can find the hook
    # alone, half added or half removed, and is then none of its business.
    if kwargs is not None:
        see(args, kwargs)


@contextmanager
def feeding(module: nn.Module, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Give the module `change(x)` in place of its first argument x."""
    scope = _scope.current

    def hook(module: nn.Module, args: Any) -> Any:
        return (change(args[0]), *args[1:]) if args and _scope.current is scope else None

    with HOOKS_LOCK:
        handle = module.register_forward_pre_hook(hook)
    with handle:
        yield


@contextmanager
def changing(changes: Mapping[nn.Module, Callable[[Tensor, Tensor], Tensor]]) -> Iterator[None]:
    """Give `change(x, output)` in place of each module's output for its first argument x."""
    scope = _scope.current

    def hook(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return changes[module](args[0], output) if _scope.current is scope else output

    with ExitStack() as stack:
        with HOOKS_LOCK:
            for module in changes:
                stack.enter_context(module.register_forward_hook(hook))
        yield
