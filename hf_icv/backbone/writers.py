"""Find, by a trial, the modules whose outputs add up to a model's residual stream."""

import torch
import transformers
from torch import Tensor, nn

from hf_icv.backbone.core import Core, input_device, without_cache
from hf_icv.backbone.hooks import Reader, hooked
from hf_icv.backbone.layout import Layout
from hf_icv.backbone.modes import evaluating

_LEAST_FACTOR = 0.02  # some models scale what they add, but none by so little


def residual_writers(model: Core, layout: Layout) -> list[nn.Module]:
    """The embeddings and linear maps of which each block's output is a weighted sum."""
    blocks = [f"{layout.path}.{layer}" for layer in range(layout.depth)]
    modules = {
        name: module
        for name, module in model.named_modules()
        if name in blocks or isinstance(module, nn.Embedding | nn.Linear | transformers.Conv1D)
    }
    ids, outputs = torch.arange(1, 9, device=input_device(model))[None], dict[str, Tensor]()

    def keep(name: str, output: Tensor) -> None:
        if output.numel() == ids.numel() * layout.width:
            outputs[name] = output.cpu().double().view(-1, layout.width)

    with evaluating(model), hooked(Reader(keep), modules):
        model(**layout.task.inputs(ids), **without_cache(model))

    writers, before = [], [name for name in outputs if isinstance(modules[name], nn.Embedding)]
    for layer, block in enumerate(blocks):
        names = before + [name for name in outputs if name.startswith(f"{block}.")]
        factors = _factors([outputs[name] for name in names], outputs[block], model.dtype) if names else None
        if factors is None:
            raise ValueError(
                f"The output of block {layer} of {type(model).__name__} is not a sum of embeddings and linear maps, "
                "as when a norm or a mixture of experts follows them. So their weights cannot remove a direction. "
                "Keep it as an adapter."
            )
        writers += [name for name, factor in zip(names, factors, strict=True) if abs(factor) > _LEAST_FACTOR]
        before = [block]
    return [modules[name] for name in writers if name not in blocks]


def _factors(parts: list[Tensor], whole: Tensor, dtype: torch.dtype) -> list[float] | None:
    """Those with which the `parts` add up to the `whole` [tokens, hidden], if there are any."""
    lengths = whole.norm(dim=1, keepdim=True).clamp_min(1e-20)  # or a first token's huge activation would decide
    columns, wanted = torch.stack([(part / lengths).flatten() for part in parts], dim=1), (whole / lengths).flatten()
    factors = torch.linalg.lstsq(columns, wanted).solution
    close = (columns @ factors - wanted).norm() <= max(1e-4, 2 * torch.finfo(dtype).eps) * wanted.norm()
    return list(factors.tolist()) if close else None
