"""Find the linear map whose output a block adds to its own, where a shift can be built into the weights."""

import torch
from torch import Tensor, nn

from hf_icv.models.core import Core, input_device, without_cache
from hf_icv.models.hooks import watching
from hf_icv.models.layout import Layout
from hf_icv.models.modes import evaluating


def output_projection(model: Core, layout: Layout, layer: int, nothing: str) -> str:
    """The block's last linear map, once a trial shows that what is added to it reaches the output unchanged."""
    from transformers.pytorch_utils import Conv1D

    path = f"{layout.path}.{layer}"
    modules = {
        name: module
        for name, module in model.get_submodule(path).named_modules(prefix=path)
        if name == path or isinstance(module, nn.Linear | Conv1D)
    }
    ids = torch.arange(1, 6, device=input_device(model))[None]

    def run() -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = {}
        with evaluating(model), watching(modules, outputs.__setitem__):
            model(**layout.task.inputs(ids), **without_cache(model))
        return outputs

    before = run()
    plain = before.pop(path).float()
    name = next((name for name in reversed(before) if before[name].shape[-1] == layout.width), None)
    if name is not None:
        push = torch.linspace(-1, 1, layout.width, device=plain.device) * plain.abs().max()
        with watching({name: modules[name]}, lambda _, output: output + push.to(output)):
            error = (run()[path].float() - plain - push).abs().max()
        if error <= max(1e-4, 8 * torch.finfo(model.dtype).eps) * push.max():
            return name
    raise ValueError(
        f"In block {layer} of {type(model).__name__}, a norm, a scale or a mixture of experts comes after the "
        f"last linear map, so {nothing} can stand in for the shift. Keep it as an adapter, or export it as GGUF."
    )
