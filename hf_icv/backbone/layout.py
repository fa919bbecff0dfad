"""Find a model's blocks and their parts by their shape, and check each finding with a trial forward pass."""

import operator
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
import transformers
from torch import Tensor, nn

from hf_icv.backbone.core import Core, Model, input_device, unwrap, without_cache
from hf_icv.backbone.hooks import Editor, Reader, hooked
from hf_icv.backbone.modes import evaluating
from hf_icv.backbone.tasks import Task, task_of
from hf_icv.tokens.encoding import check_fits

_TRIAL_SHAPE = (2, 5)  # unequal, so that a model that swaps batch and time shows it
_MLP_NAMES = ("mlp", "feed_forward", "ffn", "block_sparse_moe", "mlp_block", "ff", "moe")
_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions", "context_length")
_OVERRIDE = "Name the ModuleList of blocks yourself, as in blocks='model.layers'."


@dataclass(frozen=True)
class Layout:
    """Where a model's activations are. Paths are relative to `unwrap(model)`."""

    task: Task
    path: str
    depth: int
    width: int
    mlps: dict[int, str]
    """The path of each block's MLP, where it has one whose output can be steered."""
    context: int | None
    looks_ahead: bool
    """Whether a token sees those after it, as in an encoder."""
    idle: tuple[int, ...]
    """Blocks that text does not pass through, such as those that only attend to an image."""

    def resolve(self, layers: Iterable[int] | None) -> list[int]:
        """As `resolve_layers`, among the blocks that text passes through."""
        resolved = resolve_layers(layers, self.depth)
        if layers is not None and (idle := [layer for layer in resolved if layer in self.idle]):
            raise ValueError(f"Blocks {idle} run only when there is an image, so they cannot be read or steered.")
        return [layer for layer in resolved if layer not in self.idle]

    def check_room(self, prompt: int, answer: int, what: str) -> None:
        """Refuse a prompt and an answer of these lengths if the model's context cannot hold them."""
        check_fits(self.task.positions(prompt, answer), self.context, what)

    def blocks(self, model: Model) -> list[nn.Module]:
        return list(unwrap(model).get_submodule(self.path).children())


_found: WeakKeyDictionary[nn.Module, dict[tuple[str, int], Layout]] = WeakKeyDictionary()


def resolve_layers(layers: Iterable[int] | None, depth: int) -> list[int]:
    """Sorted zero-based block indices: all for `None`, and negative ones counted from `depth`."""
    if layers is None:
        return list(range(depth))
    indices = check_layers(layers)
    for layer in indices:
        if not -depth <= layer < depth:
            raise ValueError(
                f"Layer {layer} is out of range: the model has {depth} blocks. "
                f"Use 0 to {depth - 1}, or -1 to -{depth} to count from the end."
            )
    return sorted({layer % depth for layer in indices})


def check_layers(layers: Iterable[int]) -> list[int]:
    try:
        indices = [operator.index(layer) for layer in layers]
    except TypeError:
        raise TypeError(f"layers must be a list of block indices, such as [4, 5], not {layers!r}.") from None
    if not indices:
        raise ValueError("layers is empty. Name at least one block, or pass None for all of them.")
    return indices


def find_layout(model: Model, blocks: str | None = None) -> Layout:
    """Locate the model's blocks, or check the ones at the dotted path `blocks`."""
    task, core = task_of(model), unwrap(model)
    known = _found.setdefault(core, {})
    faults = []
    for path in task.block_lists(core) if blocks is None else [_existing(core, blocks)]:
        key = (path, _length(core, path))
        if key not in known:
            outcome = _try_blocks(task, core, path)
            if isinstance(outcome, str):
                faults.append(f"In {path!r}, {outcome}.")
                continue
            known[key] = outcome
        return known[key]
    reason = " ".join(faults) or "It has no ModuleList of whole blocks as long as its config says it is deep."
    raise ValueError(f"Cannot find blocks to work on in {type(core).__name__}. {reason} {_OVERRIDE}")


def _length(core: Core, path: str) -> int:
    return len(cast(nn.ModuleList, core.get_submodule(path)))


def _existing(core: Core, path: str) -> str:
    lists = [name for name, module in core.named_modules() if isinstance(module, nn.ModuleList) and module]
    if path not in lists:
        raise ValueError(f"blocks={path!r} is not a ModuleList of {type(core).__name__}. It has {lists[:8]}.")
    return path


def _try_blocks(task: Task, core: Core, path: str) -> Layout | str:
    """The layout with the blocks at `path`, or what is wrong with them."""
    blocks = [f"{path}.{index}" for index in range(_length(core, path))]
    mlps = {
        index: f"{block}.{name}"
        for index, block in enumerate(blocks)
        for name in reversed(_MLP_NAMES)
        if isinstance(getattr(core.get_submodule(block), name, None), nn.Module)
    }
    outputs: dict[str, list[Any]] = defaultdict(list)
    modules = {name: core.get_submodule(name) for name in [*blocks, *mlps.values()]}
    ids = torch.ones(_TRIAL_SHAPE, dtype=torch.long, device=input_device(core))
    ids[1, -1] = 3  # the rows differ in their last token alone
    with evaluating(core), hooked(Reader(lambda name, hidden: outputs[name].append(hidden)), modules):
        try:
            core(**task.inputs(ids), **without_cache(core))
        except Exception as error:
            # A classifier's head may want a padding or an end token, which is no fault of the blocks.
            if core.can_generate() or not outputs[blocks[-1]]:
                raise ValueError(
                    f"{type(core).__name__} does not run on text alone, so its blocks cannot be checked: "
                    f"{type(error).__name__}: {textwrap.shorten(str(error), 300)}"
                ) from error

    # Mllama's cross-attention blocks stand between the others, and are skipped when there is no image.
    crossing = getattr(core.config.get_text_config(decoder=True), "cross_attention_layers", None) or ()
    idle = tuple(index for index, block in enumerate(blocks) if index in crossing and not outputs[block])
    running = {index: block for index, block in enumerate(blocks) if index not in idle}
    for index, block in running.items():
        if len(outputs[block]) != 1:
            return f"block {index} runs {len(outputs[block])} times in one forward pass instead of once"
        shape = tuple(getattr(outputs[block][0], "shape", ()))
        if shape[:-1] != _TRIAL_SHAPE or shape != outputs[blocks[0]][0].shape:
            return (
                f"block {index} returns shape {shape} for input of shape {_TRIAL_SHAPE}, "
                "instead of [batch, tokens, hidden]"
            )

    def is_branch(index: int) -> bool:
        """An MLP that adds the residual itself returns the block's output, and not a branch of it."""
        seen, whole = outputs[mlps[index]], outputs[blocks[index]][0]
        fits = len(seen) == 1 and isinstance(seen[0], Tensor) and seen[0].shape == whole.shape
        return fits and seen[0] is not whole

    first, again = outputs[running[max(running)]][0][:, 0].float()
    config = core.config.get_text_config(decoder=True)
    limits = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    return Layout(
        task=task,
        path=path,
        depth=len(blocks),
        width=outputs[blocks[0]][0].shape[-1],
        mlps={index: mlp for index, mlp in mlps.items() if index in running and is_branch(index)},
        context=next((limit for limit in limits if isinstance(limit, int) and limit > 0), None),
        idle=idle,
        looks_ahead=not (core.can_generate() or task.has_encoder or torch.allclose(first, again, rtol=1e-6)),
    )


def output_projection(model: Core, layout: Layout, layer: int, nothing: str) -> str:
    """The path of the block's last linear map, if a trial shows that what is added there reaches the output."""
    path = f"{layout.path}.{layer}"
    modules = {
        name: module
        for name, module in model.get_submodule(path).named_modules(prefix=path)
        if name == path or isinstance(module, nn.Linear | transformers.Conv1D)
    }
    ids = torch.arange(1, 6, device=input_device(model))[None]

    def run() -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = {}
        with evaluating(model), hooked(Reader(outputs.__setitem__), modules):
            model(**layout.task.inputs(ids), **without_cache(model))
        return outputs

    before = run()
    plain = before.pop(path).float()
    name = next((name for name in reversed(before) if before[name].shape[-1] == layout.width), None)
    if name is not None:
        push = torch.linspace(-1, 1, layout.width, device=plain.device) * plain.abs().max()
        with hooked(Editor(lambda _, args, output: output + push.to(output)), {name: modules[name]}):
            error = (run()[path].float() - plain - push).abs().max()
        if error <= max(1e-4, 8 * torch.finfo(model.dtype).eps) * push.max():
            return name
    raise ValueError(
        f"In block {layer} of {type(model).__name__}, a norm, a scale or a mixture of experts comes after the "
        f"last linear map, so {nothing} can stand in for the shift. Keep it as an adapter, or export it as GGUF."
    )
