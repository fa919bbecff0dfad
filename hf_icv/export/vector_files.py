"""Read the vectors that other tools save, with the block that each belongs to."""

import os
import pickle
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from hf_icv.data.text import check_file
from hf_icv.export.autoencoders import DECODER, block_of_autoencoder, weights_in
from hf_icv.export.control_vector import read_control_vector
from hf_icv.interventions.vector import Origin, SteeringVector, origin_of, vector_from
from hf_icv.store.format import MAX_WEIGHTS_BYTES, check_size

_BLOCK_KEY = re.compile(r"(?:(?:\w+\.)*(?:layers|h|blocks|directions?)\.)?([0-9]{1,6})")
_MOST_BLOCKS = 4096
_LAYER = "layer= (--layer), the block whose output it belongs to, counted from 0"


def read_vector(
    path: str | os.PathLike[str], *, layer: int | None = None, feature: int | None = None, depth: int | None = None
) -> SteeringVector:
    """Read a vector from a `.gguf`, `.pt`, `.npy` or `.safetensors` file. Nothing but tensors is unpickled.

    Its default rule is `"add"`, and it keeps the length that it has in the file.

    Args:
        path: The file, or a sparse autoencoder's folder.
        layer: The block whose output the vector belongs to, counted from 0. It is needed if the file does not say.
            If the file has vectors for several blocks, it picks one.
        feature: The row of a sparse autoencoder's decoder.
        depth: The model's number of blocks. By default, a matrix is taken to have a row more than that, as
            `hidden_states` does, where row 0 is the embeddings.
    """
    path = weights_in(Path(path).expanduser())
    for name, number in (("layer", layer), ("feature", feature), ("depth", depth)):
        if number is not None and not (isinstance(number, int | np.integer) and number >= 0):
            raise ValueError(f"{name} must be a whole number from 0 up, not {number!r}.")
    found, origin = _load(path), Origin(rule="add", files=(path.name,))
    if isinstance(found, Mapping) and DECODER in found:
        row = _feature_of(found[DECODER], feature, path)
        found = {block_of_autoencoder(path, layer): row}
        origin = origin._replace(files=(f"feature {feature} of {path.name}",))
    elif feature is not None:
        raise ValueError(f"feature is for a sparse autoencoder, and {path} has no decoder {DECODER!r}.")
    elif isinstance(found, SteeringVector):
        origin, found = origin_of(found), found.directions
    elif isinstance(found, Mapping) and len(found) == 1 and not re.search("[0-9]", str(*found)):
        (found,) = found.values()  # under a name such as "vector"

    if isinstance(found, Mapping):
        directions = _by_key(found, path)
    elif len(rows := _rows(found, path)) > 1:
        directions = _by_row(rows, depth, path)
        origin = origin._replace(rows=len(rows) if depth is None else None)
    else:
        directions = {layer: rows[0]}
    return vector_from(_chosen(directions, layer, path), origin)


def _load(path: Path) -> Any:
    check_file(path)
    if (suffix := path.suffix.lower()) == ".gguf":
        return read_control_vector(path)
    if suffix not in _LOADERS:
        raise ValueError(f"{path} is not a vector's file: its name must end in .gguf, {', '.join(_LOADERS)}.")
    if suffix != ".safetensors":  # which is mapped, and not read, so an autoencoder may have any size
        check_size(path.stat().st_size, MAX_WEIGHTS_BYTES, str(path))
    try:
        return _LOADERS[suffix](path)
    except pickle.UnpicklingError:
        raise ValueError(
            f"{path} is damaged, or holds objects other than tensors. Those are not loaded, because that could run "
            "code. If you trust the file, load it with the tool that made it, and save only its tensors."
        ) from None
    except Exception as error:  # each library fails in its own ways
        raise ValueError(f"{path} is truncated, or is not a {suffix} file of numbers ({error}).") from None


def _from_torch(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True)


def _from_numpy(path: Path) -> Tensor:
    array = np.load(path, mmap_mode="r", allow_pickle=False)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))


_LOADERS: dict[str, Callable[[Path], Any]] = {
    ".pt": _from_torch,
    ".pth": _from_torch,
    ".npy": _from_numpy,
    ".safetensors": safetensors.torch.load_file,
}


def _rows(found: Any, path: Path) -> Tensor:
    """[rows, hidden], without the dimensions of length 1 that a batch leaves."""
    if isinstance(found, list | tuple) and 0 < len(found) <= _MOST_BLOCKS:
        parts = [_one_row(part, path) for part in found]
        if len({len(part) for part in parts}) > 1:
            raise ValueError(f"The vectors in {path} differ in width. All must have the model's hidden size.")
        return torch.stack(parts)
    if not (isinstance(found, Tensor) and found.is_floating_point()):
        what = f"numbers of type {found.dtype}" if isinstance(found, Tensor) else f"a {type(found).__name__}"
        raise ValueError(f"{path} holds {what}, where a tensor of floating-point numbers belongs.")
    check_size(4 * found.numel(), MAX_WEIGHTS_BYTES, f"A tensor in {path}")
    if (
        (rows := found.to_dense().squeeze()).ndim not in (1, 2)
        or not found.numel()
        or len(torch.atleast_2d(rows)) > _MOST_BLOCKS
    ):
        raise ValueError(f"{path} holds a tensor of shape {list(found.shape)}, not [hidden] or [blocks, hidden].")
    return rows if rows.ndim == 2 else rows[None]


def _one_row(found: Any, path: Path) -> Tensor:
    if isinstance(found, list | tuple) or len(rows := _rows(found, path)) > 1:
        raise ValueError(f"{path} holds several vectors for one block. Save just one for each.")
    return rows[0]


def _feature_of(decoder: Any, feature: int | None, path: Path) -> Tensor:
    if not isinstance(decoder, Tensor) or decoder.ndim != 2:
        raise ValueError(f"{DECODER!r} in {path} is not a matrix of shape [features, hidden].")
    if feature is None or feature >= len(decoder):
        raise ValueError(f"{path} is a sparse autoencoder. Give feature= (--feature), from 0 to {len(decoder) - 1}.")
    return decoder[feature]


def _by_key(found: Mapping[Any, Any], path: Path) -> dict[int | None, Tensor]:
    directions: dict[int | None, Tensor] = {}
    for key, value in found.items():
        match = _BLOCK_KEY.fullmatch(str(key))
        if (block := int(match[1]) if match else None) in directions or not (match or key is None):
            raise ValueError(
                f"{path} has the key {str(key)[:60]!r}. Each key must name a different block, counted from 0, as 15 "
                "and 'layers.15' do."
            )
        directions[block] = _one_row(value, path)
    return directions


def _by_row(rows: Tensor, depth: int | None, path: Path) -> dict[int | None, Tensor]:
    if depth not in (None, len(rows), len(rows) - 1):
        raise ValueError(
            f"{path} has {len(rows)} rows, and the model has {depth} blocks. It needs a row for each block, perhaps "
            "after one for the embeddings."
        )
    return dict(enumerate(rows if depth == len(rows) else rows[1:]))


def _chosen(directions: dict[Any, Tensor], layer: int | None, path: Path) -> dict[int, Tensor]:
    if None in directions:
        raise ValueError(f"{path} does not say which block its vector is for. Give {_LAYER}.")
    if not directions:
        raise ValueError(f"{path} holds no vector.")
    if layer is not None and layer not in directions:
        raise ValueError(f"{path} has nothing for layer {layer}. Its blocks, counted from 0, are {sorted(directions)}.")
    return directions if layer is None else {layer: directions[layer]}
