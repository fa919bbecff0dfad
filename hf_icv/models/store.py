"""Keep many activations within a memory budget, to be read back one layer at a time."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

MEMORY_BUDGET = 2**29  # bytes; anything larger goes to a temporary file


@contextmanager
def by_layer(chunks: Iterable[Tensor], shape: tuple[int, int, int, int]) -> Iterator[Sequence[Tensor]]:
    """Take float32 chunks of `shape` [examples, texts, layers, hidden], and give each layer's whole."""
    examples, texts, layers, hidden = shape
    done = 0
    if 4 * math.prod(shape) <= MEMORY_BUDGET:
        kept = torch.empty(layers, examples, texts, hidden, dtype=torch.float32, device="cpu")
        for chunk in chunks:
            kept[:, done : done + len(chunk)] = chunk.movedim(2, 0)
            done += len(chunk)
        yield kept.unbind()
        return
    with tempfile.TemporaryFile() as file:
        for chunk in chunks:
            for layer in range(layers):
                file.seek(4 * (layer * examples + done) * texts * hidden)
                file.write(chunk[:, :, layer].contiguous().numpy().data)
            done += len(chunk)
        yield _LayerFile(file, layers, (examples, texts, hidden))


class _LayerFile(Sequence[Tensor]):
    def __init__(self, file: IO[bytes], layers: int, shape: tuple[int, ...]) -> None:
        self.file, self.layers, self.shape = file, range(layers), shape

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, layer: Any) -> Any:
        count = math.prod(self.shape)
        self.file.seek(4 * count * self.layers[layer])
        return torch.from_numpy(np.fromfile(self.file, np.float32, count)).view(self.shape)
