"""Keep many activations within a memory budget, to be read back one layer at a time."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from hf_icv.models.devices import CPU, spare_bytes

MEMORY_BUDGET = 2**29  # bytes on the host. An accelerator gives half of what it has free.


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
