"""Keep many activations within a memory budget, to be read back one layer at a time."""

import math
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

MEMORY_BUDGET = 2**29  # bytes; anything larger goes to a temporary file


def by_layer(chunks: Iterable[Tensor], shape: tuple[int, int, int, int]) -> Iterator[Tensor]:
    """Take float32 chunks of `shape` [examples, texts, layers, hidden], and yield each layer's whole."""
    examples, texts, layers, hidden = shape
    example_bytes = 4 * texts * hidden
    with tempfile.SpooledTemporaryFile(max_size=MEMORY_BUDGET) as file:
        if 4 * math.prod(shape) > MEMORY_BUDGET:
            file.rollover()
        done = 0
        for chunk in chunks:
            for layer in range(layers):
                file.seek((layer * examples + done) * example_bytes)
                file.write(chunk[:, :, layer].contiguous().numpy().data)
            done += len(chunk)
        file.seek(0)
        for _ in range(layers):
            layer_array = np.empty((examples, texts, hidden), dtype=np.float32)
            file.readinto(layer_array.data)
            yield torch.from_numpy(layer_array)
