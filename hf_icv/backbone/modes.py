"""Put a model in evaluation mode for a while, though other threads may be doing the same."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from hf_icv.backbone.core import Model

# Modes belong to all threads. The first to enter changes one, and the last to leave puts it back.
_lock = threading.Lock()
_paused: Counter[nn.Module] = Counter()
_eager_users: list[Model] = []
_eager_stance = ExitStack()


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Switch dropout, gradients and compilation off, and afterwards put each module back in its mode."""
    with _without_dropout(model), _eagerly(model), torch.no_grad():
        yield


@contextmanager
def _without_dropout(model: Model) -> Iterator[None]:
    with _lock:
        training = [module for module in model.modules() if module.training or module in _paused]
        _paused.update(training)
        for module in training:
            module.training = False
    try:
        yield
    finally:
        with _lock:
            _paused.subtract(training)
            for module in training:
                if not _paused[module]:
                    del _paused[module]
                    module.training = True


@contextmanager
def _eagerly(model: Model) -> Iterator[None]:
    """A compiled graph would not run hooks that it was not traced with."""
    if not any(map(_is_compiled, model.modules())):
        yield
        return
    with _lock:
        if not _eager_users:
            _eager_stance.enter_context(torch.compiler.set_stance("force_eager"))
        _eager_users.append(model)
    try:
        yield
    finally:
        with _lock:
            _eager_users.remove(model)
            if not _eager_users:
                _eager_stance.close()


def _is_compiled(module: nn.Module) -> bool:
    compiled_forward = hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    return compiled_forward or module._compiled_call_impl is not None
