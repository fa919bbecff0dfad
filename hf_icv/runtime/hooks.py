"""Steering as an action on a model's hooks, with the checks that it really took place."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from hf_icv.backbone.core import Model, unwrap
from hf_icv.backbone.hooks import Action, Holding, Hooks, Slot
from hf_icv.backbone.layout import Layout
from hf_icv.runtime.frame import Frame
from hf_icv.runtime.plan import Plan, Site

Framer: TypeAlias = Callable[[Any, Any], Frame]
"""Makes the frame of a forward pass from its `args` and `kwargs`."""


@dataclass
class _Steering(Action):
    """A steered call under way."""

    plan: Plan
    framer: Framer | None
    frame: Frame | None = None
    lambdas: list[Tensor] = field(default_factory=list)  # of the current forward pass
    edited: dict[Site, bool] = field(default_factory=dict)
    recomputable: bool = False

    def before(self, args: Any, kwargs: Any) -> None:
        if self.framer is not None:
            self.frame = self.framer(args, kwargs)
            self.lambdas = self.plan.lambdas(self.frame)

    def after(self, site: Site, args: Any, hidden: Tensor) -> Tensor | None:
        if site in self.plan.latches and self.frame is not None:
            for latch in self.plan.latches[site]:
                latch.see(hidden, self.frame)
            self.lambdas = self.plan.lambdas(self.frame)
        if site not in self.plan.sites:
            return None
        self.edited[site] = True
        return self.plan.apply(site, hidden, self.lambdas, may_overwrite=_is_disposable(hidden, args))


class SteeringHooks(Hooks):
    """Hooks on each block of a model, and on each block's MLP."""

    def __init__(self, model: Model, layout: Layout) -> None:
        self._core = core = unwrap(model)
        blocks = {("block", layer): block for layer, block in enumerate(layout.blocks(core))}
        mlps = {("mlp", layer): core.get_submodule(path) for layer, path in layout.mlps.items()}
        super().__init__(blocks | mlps, core, first=True)

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError("This model was unloaded. Use the model that unload() returned, or wrap it again.")

    @contextmanager
    def following(self, plan: Plan | None, frame: Frame | Framer | None) -> Iterator[None]:
        """Steer this thread's forward passes by `plan`, or not at all for `None`.

        One pass can be given its frame. Several, as `generate` makes, need a function that frames each.
        """
        call = None
        if plan is not None and isinstance(frame, Frame):
            call = _Steering(plan, None, frame, plan.lambdas(frame))
        elif plan is not None and not isinstance(frame, Frame):
            call = _Steering(plan, frame)
        with self.running(call):
            self.check_open()
            yield
        if call is not None:
            self._check_followed(call)

    def checkpoint_options(self) -> dict[str, Any]:
        """For `torch.utils.checkpoint`, so that a block that is run again for its gradient is steered again."""
        return {"use_reentrant": False, "context_fn": partial(_checkpoint_contexts, self.slot)}

    def _check_followed(self, call: _Steering) -> None:
        core = self._core
        if len(call.edited) < len(call.plan.sites):
            # In training, LayerDrop skips blocks at random.
            drops = core.training and any(getattr(module, "layerdrop", 0) for module in core.modules())
            droppable = set(core.modules()) if drops else set()
            missed = [site for site in call.plan.sites if site not in call.edited]
            if layers := sorted({site[1] for site in missed if self.sites[site] not in droppable}):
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


def _checkpoint_contexts(slot: Slot) -> tuple[nullcontext[None], Holding]:
    """For the forward pass, and for the backward pass, which may run in another thread."""
    if isinstance(slot.action, _Steering):
        slot.action.recomputable = True
    return nullcontext(), Holding(slot, slot.action)


def _is_disposable(hidden: Tensor, args: Any) -> bool:
    """Whether a block made this tensor in half precision for its output alone, and no gradient or graph needs it."""
    if hidden.element_size() > 2 or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return (
        bool(args)
        and isinstance(args[0], Tensor)
        and hidden.is_contiguous()
        and hidden.data_ptr() != args[0].data_ptr()
    )
