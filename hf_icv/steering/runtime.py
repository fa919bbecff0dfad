"""The hooks that carry out a plan, in the thread that asked for it and nowhere else."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from hf_icv.models.hooks import hidden_of, with_hidden
from hf_icv.models.layout import Layout, unwrap
from hf_icv.steering.plan import Plan
from hf_icv.steering.positions import inputs_of, positions_of

_MARKED = "_hf_icv_set_forward"


class _Current(threading.local):
    """This thread's plan. A `ContextVar` would break `torch.compile(fullgraph=True)`."""

    def __init__(self) -> None:
        self.plan: Plan | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Current, ()  # a copy of the model starts idle


class _SteerHook:
    def __init__(self, current: _Current, site: str, layer: int) -> None:
        self.current, self.site, self.layer = current, site, layer

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        plan = self.current.plan
        if plan is None or plan.rule.site != self.site:
            return None
        return with_hidden(output, plan.steer(self.layer, hidden_of(output)))


class _LocateHook:
    def __init__(self, current: _Current) -> None:
        self.current = current

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        plan = self.current.plan
        if plan is None or plan.prompt_width is None:
            return
        inputs = inputs_of(args, kwargs)
        if inputs is None:
            raise ValueError("Cannot steer a forward pass that has neither input_ids nor inputs_embeds.")
        offsets = positions_of(inputs, args, kwargs) - (plan.prompt_width - 1) if plan.positional else None
        plan.locate(len(inputs), offsets)


class Runtime:
    """Hooks on one model, idle outside `following`, and removed when this object is closed or dropped."""

    def __init__(self, model: nn.Module, layout: Layout) -> None:
        core = unwrap(model)
        self._current = _Current()
        sites = [("block", layer, block) for layer, block in enumerate(layout.blocks(core))]
        sites += [("mlp", layer, core.get_submodule(path)) for layer, path in layout.mlps.items()]
        self._modules = [module for _, _, module in sites]
        self._handles = [core.register_forward_pre_hook(_LocateHook(self._current), with_kwargs=True)]
        for site, layer, module in sites:
            # First among the hooks, so that `output_hidden_states` and users' hooks see the steered value.
            hook = _SteerHook(self._current, site, layer)
            self._handles.append(module.register_forward_hook(hook, prepend=True))
            _mark(module)
        self._arm()

    def _arm(self) -> None:
        self.close = weakref.finalize(self, _remove, self._handles, self._modules)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "close"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._arm()

    @contextmanager
    def following(self, plan: Plan | None) -> Iterator[None]:
        """Steer this thread's forward passes by `plan`, or not at all for `None`."""
        outer, self._current.plan = self._current.plan, plan
        try:
            yield
        finally:
            self._current.plan = outer
        if plan is not None and not plan.applied:
            raise RuntimeError(
                "The model ran without steering: its blocks were replaced after it was wrapped, or it ran "
                "in another thread. Wrap the model after any change to its modules."
            )

    def unsteered(self, processors: Sequence[Any], plan: Plan) -> list[Any]:
        """Pause steering around logits processors, since one may call the base model, as contrastive ones do."""

        def switch(to: Plan | None, input_ids: Tensor, scores: Tensor) -> Tensor:
            self._current.plan = to
            return scores

        return [partial(switch, None), *processors, partial(switch, plan)]


def _mark(module: nn.Module) -> None:
    """Dynamo does not guard on hooks, and would reuse the graph of an unhooked model of the same class.

    It does guard on whether `forward` is an instance attribute, so make it one.
    """
    if "forward" not in vars(module):
        vars(module).update({"forward": module.forward, _MARKED: True})


def _remove(handles: list[RemovableHandle], modules: list[nn.Module]) -> None:
    for handle in handles:
        handle.remove()
    for module in modules:
        shared = any(isinstance(hook, _SteerHook) for hook in module._forward_hooks.values())
        if not shared and vars(module).pop(_MARKED, False):
            replaced_since = getattr(module.forward, "__func__", None) is not type(module).forward
            if not replaced_since:
                del module.forward
