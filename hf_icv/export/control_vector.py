"""llama.cpp's control vectors, which repeng and EasySteer read too. `direction.N` adds to block N's output."""

import os
import re
from pathlib import Path

import torch

from hf_icv.data.text import check_file
from hf_icv.extras import require
from hf_icv.interventions.vector import Origin, SteeringVector, vector_from
from hf_icv.store.format import MAX_WEIGHTS_BYTES, check_size

_ARCHITECTURE = "controlvector"


def write_control_vector(shift: SteeringVector, model_type: str, path: Path) -> None:
    if 0 in shift.directions:
        raise ValueError(
            "A GGUF control vector cannot steer block 0, and this adapter does. Fit it again with the default "
            f"layers, or with others from 1 up, such as --layers 1-{max(*shift.directions, 1)} (layers= in Python). "
            "If you imported it, import just one --layer."
        )
    writer = require("gguf", "gguf", "Writing GGUF").GGUFWriter(path, _ARCHITECTURE)
    writer.add_string(f"{_ARCHITECTURE}.model_hint", model_type)
    writer.add_uint32(f"{_ARCHITECTURE}.layer_count", len(shift.directions))
    for layer, direction in shift.directions.items():
        writer.add_tensor(f"direction.{layer}", direction.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_control_vector(path: str | os.PathLike[str]) -> SteeringVector:
    """Read a GGUF control vector, such as one from repeng. Its default rule is `"add"`, as in llama.cpp."""
    gguf, path = require("gguf", "gguf", "Reading GGUF"), Path(path)
    check_file(path)
    check_size(path.stat().st_size, MAX_WEIGHTS_BYTES, str(path))
    try:
        reader = gguf.GGUFReader(path)
        architecture, hint, mode = (
            getattr(reader.get_field(key), "contents", lambda: None)()
            for key in ("general.architecture", f"{_ARCHITECTURE}.model_hint", "glp.mode")
        )
    except (ValueError, IndexError, KeyError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path} is truncated or is not a GGUF file ({error}). Export it again.") from None
    if architecture != _ARCHITECTURE:
        raise ValueError(f"{path} is not a control vector: its architecture is {architecture!r}.")
    if mode not in (None, "add"):
        raise ValueError(
            f"{path} is made for the mode {mode!r} (glp.mode), and adding its directions would do something else. "
            "Only control vectors that are added can be read."
        )
    directions = {}
    for tensor in reader.tensors:
        match = re.fullmatch(r"direction\.(0|[1-9][0-9]{0,5})", tensor.name)
        if match is None or tensor.data.dtype.kind != "f":
            raise ValueError(f"{path} holds {tensor.name!r}, where only floating-point 'direction.N' belong.")
        directions[int(match[1])] = torch.from_numpy(tensor.data.astype("float32"))
    return vector_from(
        directions, Origin(hint if isinstance(hint, str) and hint else None, rule="add", files=(path.name,))
    )
