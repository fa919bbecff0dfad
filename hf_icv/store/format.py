"""What adapters and probes have in common on disk."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import safetensors.torch
import torch
from pydantic import Field
from safetensors import SafetensorError
from torch import Tensor

from hf_icv.auto_loading import MODEL_TYPE
from hf_icv.backbone.identity import Base
from hf_icv.registry import PROBES
from hf_icv.store.card import Card
from hf_icv.store.migrations import FORMAT_VERSION, migrate

CONFIG_NAME = "config.json"
CARD_NAME = "README.md"

MAX_TEXT_BYTES = 4 * 2**20
MAX_WEIGHTS_BYTES = 512 * 2**20


class Header(Base):
    """The fields of `config.json` that every kind has."""

    model_type: Literal["hf_icv"] = "hf_icv"
    format_version: int = FORMAT_VERSION
    kind: str
    weights: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}\.safetensors$")]

    def to_json(self) -> bytes:
        stored = self.model_dump(mode="json")
        first = dict.fromkeys(("model_type", "format_version", "kind"))
        signature = {"signature": stored.pop("signature")}  # last, as nobody needs to read it
        text = (json.dumps(first | stored | signature, indent=2) + "\n").encode()
        check_size(len(text), MAX_TEXT_BYTES, CONFIG_NAME)
        return text


@dataclass(frozen=True)
class Artifact:
    """An adapter or a probe, ready to be written."""

    header: Header
    tensors: Mapping[str, Tensor]
    card: Callable[[Header, str], Card]
    """Makes the card from the header as it is stored, and Python source for the loading arguments."""
    files: Mapping[str, bytes] = field(default_factory=dict)

    def weights(self) -> bytes:
        data = safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in self.tensors.items()})
        check_size(len(data), MAX_WEIGHTS_BYTES, self.header.weights)
        return data


def check_size(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise ValueError(
            f"{what} is {size:,} bytes, over the limit of {limit // 2**20} MiB. "
            "No real adapter or probe comes near that size."
        )


def read_limited(path: Path, limit: int) -> bytes:
    if not path.is_file():  # a device or a pipe would have no size, and no end
        raise FileNotFoundError(f"{path} is missing. Save or download it again.")
    check_size(path.stat().st_size, limit, str(path))
    return path.read_bytes()


def read_config(path: Path) -> dict[str, Any]:
    data = read_limited(path, MAX_TEXT_BYTES)
    try:
        config = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Mend it, or save it again.") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} holds a JSON {type(config).__name__}, not an object. Save it again.")
    return config


def current_config(config: dict[str, Any], kinds: tuple[str, ...], where: str) -> dict[str, Any]:
    """`config` in the current format, if it describes one of `kinds`. What its fields mean depends on that."""
    if config.get("model_type") != MODEL_TYPE:
        raise ValueError(
            f"{where} is not an hf_icv adapter or probe: its model_type is {config.get('model_type')!r}. "
            "A model loads with AutoModelForCausalLM.from_pretrained."
        )
    config = migrate(config, where)
    kind = config.get("kind")
    if kind not in (known := ("steering", *PROBES)):
        raise ValueError(f"{where} is not valid: the field 'kind' is {kind!r}, not one of {list(known)}.")
    if kind not in kinds:
        (found, loader), (wanted, _) = _described(str(kind)), _described(kinds[0])
        raise ValueError(f"{where} is {found}, not {wanted}. Load it with {loader}.from_pretrained.")
    return config


def _described(kind: str) -> tuple[str, str]:
    """What a kind is called, and the name of the class that loads it."""
    if kind == "steering":
        return "a steering adapter", "SteeredModelForCausalLM"
    probe = PROBES.find(kind, "kind")
    return f"{'an' if probe.noun[0] in 'aeiou' else 'a'} {probe.noun}", probe.__name__


def check_replaceable(existing: Mapping[str, Any], kind: str, where: str) -> None:
    """Only an artifact of the same kind, in a format that we know, may be written over."""
    if existing.get("model_type") != MODEL_TYPE:
        owner = "a model, or to something else that is not hf_icv's"
    elif existing.get("kind") != kind:
        owner = f"an artifact of the kind {existing.get('kind')!r}"
    elif existing.get("format_version") not in range(FORMAT_VERSION + 1):
        owner = "a newer release of hf_icv"
    else:
        return
    raise FileExistsError(
        f"Refusing to overwrite {CONFIG_NAME} in {where}, which belongs to {owner}. Choose another place."
    )


def read_tensors(path: Path) -> dict[str, Tensor]:
    data = read_limited(path, MAX_WEIGHTS_BYTES)
    index_size = int.from_bytes(data[:8], "little")
    if index_size < len(data):
        check_size(index_size, MAX_TEXT_BYTES, f"The tensor index of {path}")
    try:
        tensors = safetensors.torch.load(data)
    except (SafetensorError, KeyError) as error:
        raise ValueError(
            f"{path} is truncated or is not a safetensors file ({error}). Save or download it again."
        ) from None
    for name, tensor in tensors.items():
        if tensor.dtype != torch.float32:
            raise ValueError(f"The tensor {name!r} in {path} is {tensor.dtype}, not float32. Save it again.")
        if not tensor.isfinite().all():
            raise ValueError(f"The tensor {name!r} in {path} holds NaN or infinity. Fit and save it again.")
    return tensors
