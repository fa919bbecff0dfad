"""The hooks that carry out a plan, in the thread that asked for it and nowhere else."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from hf_icv.models.core import Model, unwrap
from hf_icv.models.hooks import HOOKS_LOCK, before_forward, hidden_of, with_hidden
from hf_icv.models.layout import Layout
from hf_icv.steering.frame import Frame
from hf_icv.steering.plan import Plan, Site
from hf_icv.steering.rules import Part

Framer: TypeAlias = Callable[[Any, Any], Frame]
"""Makes the frame of a forward pass from its `args` and `kwargs`."""

_MARKED = "_hf_icv_set_forward"


@dataclass
class _Call:
    """A steered call under way."""

    plan: Plan
    framer: Framer | None
    lambdas: list[Tensor] = field(default_factory=list)  # of the current forward pass
    edited: dict[Site, bool] = field(default_factory=dict)
    recomputable: bool = False


class _Current(threading.local):
    """This thread's call. A `ContextVar` would break `torch.compile(fullgraph=True)`."""

    def __init__(self) -> None:
        self.call: _Call | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Current, ()  # a copy of the model starts idle


@dataclass
class _FrameHook:
    current: _Current

    def __call__(self, args: Any, kwargs: Any) -> None:
        call = self.current.call
        if call is not None and call.framer is not None:
            call.lambdas = call.plan.lambdas(call.framer(args, kwargs))


@dataclass
class _EditHook:
    current: _Current
    part: Part
    layer: int

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        call = self.current.call
        if call is None or (self.part, self.layer) not in call.plan.sites:
            return None
        call.edited[self.part, self.layer] = True
        hidden = hidden_of(output)
        return with_hidden(
            output, call.plan.apply(self.part, self.layer, hidden, call.lambdas, spare=_is_spare(hidden, args))
        )


def _is_spare(hidden: Tensor, args: Any) -> bool:
    """Whether a block made this tensor in half precision for its output alone, and no gradient or graph needs it."""
    if hidden.element_size() > 2 or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return (
        bool(args)
        and isinstance(args[0], Tensor)
        and hidden.is_contiguous()
        and hidden.data_ptr() != args[0].data_ptr()
    )


@dataclass
class _Resuming:
    """Takes up a call again, in whichever thread runs the backward pass."""

    current: _Current
    call: _Call | None

    def __enter__(self) -> None:
        self.outer, self.current.call = self.current.call, self.call

    def __exit__(self, *error: Any) -> None:
        self.current.call = self.outer


def _checkpoint_contexts(current: _Current) -> tuple[nullcontext[None], _Resuming]:
    if current.call is not None:
        current.call.recomputable = True
    return nullcontext(), _Resuming(current, current.call)


class SteeringHooks:
    """Hooks on one model, idle outside `following`, and removed when this object is closed or dropped."""

    def __init__(self, model: Model, layout: Layout) -> None:
        core = unwrap(model)
        self._core = core
        self._sites: dict[Site, nn.Module] = {("block", i): block for i, block in enumerate(layout.blocks(core))}
        self._sites |= {("mlp", layer): core.get_submodule(path) for layer, path in layout.mlps.items()}
        self._current = _Current()
        self._closed = False
        with HOOKS_LOCK:
            self._handles = [before_forward(core, _FrameHook(self._current))]
            for (part, layer), module in self._sites.items():
                # First among the hooks, so that `output_hidden_states` and users' hooks see the steered value.
                self._handles.append(module.register_forward_hook(_EditHook(self._current, part, layer), prepend=True))
                _mark(module)
        self._arm()

    def _arm(self) -> None:
        self._calls = 0
        self._remove = weakref.finalize(self, _remove, self._handles, list(self._sites.values()))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_remove"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._arm()

    def close(self) -> None:
        """Take no more calls, and remove the hooks as soon as those under way have ended."""
        with HOOKS_LOCK:
            self._closed = True
            if not self._calls:
                self._remove()

    def check_open(self) -> None:
        if self._closed:
            raise RuntimeError("This model was unloaded. Use the model that unload() returned, or wrap it again.")

    @contextmanager
    def following(self, plan: Plan | None, frame: Frame | Framer | None) -> Iterator[None]:
        """Steer this thread's forward passes by `plan`, or not at all for `None`.

        One pass can be given its frame. Several, as `generate` makes, need a function that frames each.
        """
        call = None
        if plan is not None:
            call = _Call(plan, None, plan.lambdas(frame)) if isinstance(frame, Frame) else _Call(plan, frame)
        # A compiled graph holds its own copy of the hooks, and cannot take a lock.
        with nullcontext() if torch.compiler.is_compiling() else self._kept_attached():
            self.check_open()
            outer, self._current.call = self._current.call, call
            try:
                yield
            finally:
                self._current.call = outer
        if call is not None:
            self._check_followed(call)

    def checkpoint_options(self) -> dict[str, Any]:
        """For `torch.utils.checkpoint`, so that a block that is run again for its gradient is steered again."""
        return {"use_reentrant": False, "context_fn": partial(_checkpoint_contexts, self._current)}

    def _check_followed(self, call: _Call) -> None:
        core = self._core
        if len(call.edited) < len(call.plan.sites):
            # In training, LayerDrop skips blocks at random.
            droppable = set(core.modules()) if core.training and self._drops_layers() else set()
            missed = [site for site in call.plan.sites if site not in call.edited]
            if layers := sorted({site[1] for site in missed if self._sites[site] not in droppable}):
                raise RuntimeError(
                    f"The model ran without steering at blocks {layers}: they were replaced after it was wrapped, or "
                    "they ran in another thread. Wrap the model after any change to its modules."
                )
        if core.training and torch.is_grad_enabled() and core.is_activation_checkpointing and not call.recomputable:
            raise ValueError(
                "Activation checkpointing was switched on for the base alone, so the backward pass would run its "
                "blocks again unsteered. Call activation_checkpointing_enable() on the steered model, and give "
                "no context_fn."
            )

    def _drops_layers(self) -> bool:
        return any(getattr(module, "layerdrop", 0) for module in self._core.modules())

    def unsteered(self, processors: Sequence[Any]) -> list[Any]:
        """Pause this call around logits processors, since one may run the base model, as contrastive ones do."""

        def switch(to: _Call | None, input_ids: Tensor, scores: Tensor) -> Tensor:
            self._current.call = to
            return scores

        return [partial(switch, None), *processors, partial(switch, self._current.call)]

    @contextmanager
    def _kept_attached(self) -> Iterator[None]:
        with HOOKS_LOCK:
            self._calls += 1
        try:
            yield
        finally:
            with HOOKS_LOCK:
                self._calls -= 1
                if self._closed:
                    self.close()


def _mark(module: nn.Module) -> None:
    """Dynamo does not guard on hooks, and would reuse the graph of an unhooked model of the same class.

    It does guard on whether `forward` is an instance attribute, so make it one.
    """
    if "forward" not in vars(module):
        vars(module).update({"forward": module.forward, _MARKED: True})


def _remove(handles: list[RemovableHandle], modules: list[nn.Module]) -> None:
    with HOOKS_LOCK:
        for handle in handles:
            handle.remove()
        for module in modules:
            shared = any(isinstance(hook, _EditHook) for hook in list(module._forward_hooks.values()))
            if not shared and vars(module).pop(_MARKED, False):
                replaced_since = getattr(module.forward, "__func__", None) is not type(module).forward
                if not replaced_since:
                    del module.forward
