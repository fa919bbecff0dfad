"""Run a model and look at what its modules return, leaving it as it was."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Key = TypeVar("Key")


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
def watching(modules: Mapping[Key, nn.Module], see: Callable[[Key, Any], None]) -> Iterator[None]:
    """Call `see(key, hidden)` whenever one of the modules returns in this thread."""
    thread = threading.get_ident()

    def hook(key: Key, module: nn.Module, args: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            see(key, hidden_of(output))

    with ExitStack() as stack:
        for key, module in modules.items():
            stack.enter_context(module.register_forward_hook(partial(hook, key)))
        yield


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch dropout, gradients and compilation off, and afterwards put each module back in its mode."""
    # A compiled graph would not run hooks that it was not traced with.
    eager = torch.compiler.set_stance("force_eager") if any(map(_is_compiled, model.modules())) else nullcontext()
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with eager, torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


def _is_compiled(module: nn.Module) -> bool:
    compiled_forward = hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    return compiled_forward or module._compiled_call_impl is not None
