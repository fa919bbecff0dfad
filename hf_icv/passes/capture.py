"""Capture many texts' activations at each block, pooled or token by token, within a memory budget."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import IO, Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hf_icv.backbone.batches import Batch
from hf_icv.backbone.devices import CPU, send, spare_bytes
from hf_icv.backbone.modes import evaluating
from hf_icv.backbone.workers import ALONE, Workers
from hf_icv.passes.runner import Runner
from hf_icv.progress import progress
from hf_icv.tokens.encoding import Encoded

Read = Literal["last", "mean"]

_CHUNK_BYTES = 2**26
_CHUNK_TEXTS = 64
MEMORY_BUDGET = 2**29  # bytes on the host. An accelerator gives half of what it has free.


def capture(
    runner: Runner, examples: Sequence[Sequence[Encoded]], layers: Sequence[int], read: Read, workers: Workers = ALONE
) -> Iterator[Tensor]:
    """Yield float32 activations of shape [examples, texts, layers, hidden] on `runner.home`, a chunk at a time.

    Every example has the same number of texts. `workers` each read a part of a chunk, and all get the whole.
    Activations that are not finite raise after the last chunk, so that nothing waits for the device before.
    """
    if not examples:
        return
    per_example = len(examples[0])
    shape = (per_example, len(layers), runner.layout.width)
    chunk = max(1, max(_CHUNK_BYTES, (spare_bytes(runner.home) or 0) // 16) // (4 * math.prod(shape)))
    finite = torch.ones(len(layers), dtype=torch.bool, device=runner.home)

    def own_part(texts: Sequence[Encoded]) -> Tensor:
        found = _capture_chunk(runner, texts, layers, read, bar)
        if workers.count == 1:
            return found
        check_finite(found := found.cpu(), layers, runner.dtype)  # here, so that the error names the process
        return found

    with progress(total=len(examples) * per_example, desc="Reading activations", unit="text") as bar:
        for first in range(0, len(examples), chunk):
            texts = [text for example in workers.share(examples[first : first + chunk]) for text in example]
            parts = workers.gather(partial(own_part, texts))
            whole = parts[0] if len(parts) == 1 else torch.cat(parts).to(runner.home)
            finite &= _finite_by_layer(whole)
            bar.update(len(whole) - len(texts))
            yield whole.view(-1, *shape)
    _refuse_non_finite(finite, layers, runner.dtype)


def _capture_chunk(runner: Runner, texts: Sequence[Encoded], layers: Sequence[int], read: Read, bar: Any) -> Tensor:
    def pool(batch: Batch) -> Tensor:
        spans = [
            slots[-1:] if read == "last" else slots[texts[member].start :]
            for member, slots in zip(batch.members, batch.slots, strict=True)
        ]
        slots = send([slot for span in spans for slot in span], runner.device)
        starts = send([0, *accumulate(map(len, spans[:-1]))], runner.device)

        def average(hidden: Tensor) -> Tensor:
            if read == "last":
                return hidden[slots.to(hidden.device)].to(runner.device, torch.float32)
            bags = slots.to(hidden.device), hidden.float(), starts.to(hidden.device)
            return functional.embedding_bag(*bags, mode="mean").to(runner.device)

        return torch.stack(runner.read_blocks(batch, layers, average), dim=1).to(runner.home)

    activations = torch.empty(len(texts), len(layers), runner.layout.width, dtype=torch.float32, device=runner.home)
    with evaluating(runner.model):
        for batch, pooled in runner.map(pool, texts):
            activations[send(batch.members, runner.home)] = pooled
            bar.update(len(batch.members))
    return activations


def map_tokens(
    runner: Runner,
    texts: Sequence[tuple[Sequence[int], Sequence[int]]],
    layers: Sequence[int],
    reduce: Callable[[int, Tensor], Tensor],
) -> Iterator[Tensor]:
    """For each `(ids, places)` in turn, `reduce(layer, hidden)` of its float32 [places, hidden], stacked by layer.

    As in `capture`, the results are on `runner.home`, and those that are not finite raise after the last.
    """
    finite = torch.ones(len(layers), dtype=torch.bool, device=runner.home)

    def read(first: int, batch: Batch) -> list[Tensor]:
        members = zip(batch.members, batch.slots, strict=True)
        wanted = ([slots[place] for place in texts[first + member][1]] for member, slots in members)
        order, found, paths = iter(layers), [], [send(path, runner.device).long() for path in wanted]

        def each_text(hidden: Tensor) -> Tensor:
            layer = next(order)
            found.append([reduce(layer, hidden[path.to(hidden.device)].float()).to(runner.device) for path in paths])
            return hidden[:0].clone()

        runner.read_blocks(batch, layers, each_text)
        return [torch.stack(text) for text in zip(*found, strict=True)]

    for first in range(0, len(texts), _CHUNK_TEXTS):
        chunk = [Encoded(tuple(ids), 0) for ids, _ in texts[first : first + _CHUNK_TEXTS]]
        results: dict[int, Tensor] = {}
        with evaluating(runner.model):
            for batch, reduced in runner.map(partial(read, first), chunk):
                results |= dict(zip(batch.members, reduced, strict=True))
        for index in range(len(chunk)):
            result = results.pop(index).to(runner.home)
            finite &= result.flatten(1).isfinite().all(dim=1)
            yield result
    _refuse_non_finite(finite, layers, runner.dtype)


def check_finite(pooled: Tensor, layers: Sequence[int], dtype: torch.dtype) -> None:
    """Name the first block at which `pooled` [texts, layers, hidden] is not finite."""
    _refuse_non_finite(_finite_by_layer(pooled), layers, dtype)


def _finite_by_layer(pooled: Tensor) -> Tensor:
    # NaN and infinity both show in the extremes, and `pooled.isfinite()` would copy the whole tensor.
    return (pooled.amin(dim=2).isfinite() & pooled.amax(dim=2).isfinite()).all(dim=0)


def _refuse_non_finite(by_layer: Tensor, layers: Sequence[int], dtype: torch.dtype) -> None:
    if not all(finite := by_layer.tolist()):
        raise ValueError(
            f"Block {layers[finite.index(False)]} gave non-finite activations (NaN or infinity) in {dtype}. "
            "The usual cause is an overflow in float16: load the model with dtype=torch.bfloat16 or "
            "torch.float32. If it persists there, check the weights."
        )


@contextmanager
def by_layer(
    chunks: Iterable[Tensor], shape: tuple[int, int, int, int], device: torch.device = CPU
) -> Iterator[Sequence[Tensor]]:
    """Take float32 chunks of `shape` [examples, texts, layers, hidden], and give each layer's whole on `device`."""
    examples, texts, layers, hidden = shape
    done = 0
    if 4 * math.prod(shape) <= max(MEMORY_BUDGET * (device == CPU), (spare_bytes(device) or 0) // 2):
        kept = torch.empty(layers, examples, texts, hidden, dtype=torch.float32, device=device)
        for chunk in chunks:
            kept[:, done : done + len(chunk)] = chunk.movedim(2, 0)
            done += len(chunk)
        yield kept.unbind()
        return
    with tempfile.TemporaryFile() as file:
        for chunk in chunks:
            for layer in range(layers):
                file.seek(4 * (layer * examples + done) * texts * hidden)
                file.write(chunk[:, :, layer].contiguous().cpu().numpy().data)
            done += len(chunk)
        yield _LayerFile(file, layers, (examples, texts, hidden), device)


class _LayerFile(Sequence[Tensor]):
    def __init__(self, file: IO[bytes], layers: int, shape: tuple[int, ...], device: torch.device) -> None:
        self.file, self.layers, self.shape, self.device = file, range(layers), shape, device

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, layer: Any) -> Any:
        count = math.prod(self.shape)
        self.file.seek(4 * count * self.layers[layer])
        return torch.from_numpy(np.fromfile(self.file, np.float32, count)).view(self.shape).to(self.device)
