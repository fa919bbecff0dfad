"""Record which model an adapter or probe was fitted on, and compare another model with the record."""

import re
import warnings
from pathlib import Path
from typing import Annotated, Any, Literal, get_args
from weakref import WeakKeyDictionary

import torch
from huggingface_hub import utils as hub_utils
from pydantic import Field

from hf_icv.models.core import Core, Model, unwrap
from hf_icv.models.layout import Layout
from hf_icv.models.weights import cached_commit, has_peft_adapter, is_plain
from hf_icv.records import Count, Name, Record, optional

Dtype = Literal["float32", "bfloat16", "float16", "float64"]

_BFLOAT16_STEP = 2**-7  # so that loading the same weights in another dtype is no difference

_LLAMA_CPP_NAMES = {
    "mistral": "llama",
    "mixtral": "llama",
    "phi": "phi2",
    "cohere": "commandr",
    "gptbigcode": "starcoder",
}

_commits: WeakKeyDictionary[Core, str | None] = WeakKeyDictionary()


class Signature(Record):
    """What a model is, whatever it is called."""

    model_type: str
    hidden_size: Count
    depth: Count
    dtype: Dtype | None
    has_lora: bool
    """Whether it has a LoRA, or any other of peft's adapters."""
    weight_samples: dict[str, Annotated[tuple[float, ...], Field(min_length=4, max_length=4)]]


class Base(Record):
    """A base model: where it loads from, and what it is."""

    base_model_name_or_path: Name | None = None
    base_revision: Name | None = None
    lora_name_or_path: Name | None = None
    lora_revision: Name | None = None
    blocks: Name | None = None
    architecture: Name | None = optional()
    """The name of the model's class, which says what head to load it with."""
    signature: Signature


def is_hub_id(name: str | None) -> bool:
    """Whether transformers would fetch `name` from the Hub. A local path of that name comes first."""
    try:
        hub_utils.validate_repo_id(name)  # type: ignore[attr-defined]
    except ValueError:
        return False
    return name is not None and not Path(name).exists()


def portable(name: str | None) -> str | None:
    """A name that means the same from any working directory."""
    return str(Path(name).absolute()) if name and Path(name).exists() else name or None


def describe(model: Model, layout: Layout, blocks: str | None = None) -> Base:
    """Where the model loads from, and its signature."""
    core = unwrap(model)
    name = portable(core.name_or_path)
    dtype: Any = str(core.dtype).removeprefix("torch.")
    signature = Signature(
        model_type=core.config.model_type,
        hidden_size=layout.width,
        depth=layout.depth,
        dtype=dtype if dtype in get_args(Dtype) else None,
        has_lora=has_peft_adapter(core),
        weight_samples=_sample_weights(core, layout),
    )
    if core not in _commits:
        _commits[core] = cached_commit(core, str(name)) if is_hub_id(name) else None
    return Base(
        base_model_name_or_path=name,
        base_revision=_commits[core],
        blocks=blocks,
        architecture=type(core).__name__,
        signature=signature,
    )


def check_same_model(fitted: Base, given: Base, what: str) -> None:
    """Refuse a model of another shape, and warn about one that fits but differs."""
    old, new = fitted.signature, given.signature
    origin = f"The {what} was fitted on {fitted.base_model_name_or_path or 'a local model'!r}"
    if (old.hidden_size, old.depth) != (new.hidden_size, new.depth):
        raise ValueError(
            f"{origin}, of width {old.hidden_size} and depth {old.depth}, but this model has width "
            f"{new.hidden_size} and depth {new.depth}. Use that base model, or fit again on this one."
        )
    if difference := _difference(fitted, given):
        warnings.warn(
            f"{origin}, and this model is different: {difference}. Directions seldom carry over between "
            "models, so check the results or fit again.",
            stacklevel=4,
        )


def _difference(fitted: Base, given: Base) -> str | None:
    old, new = fitted.signature, given.signature
    if old.has_lora != new.has_lora:
        return f"it {'has a' if new.has_lora else 'lacks the'} LoRA adapter, or another of peft's"
    shared = old.weight_samples.keys() & new.weight_samples.keys()
    for key in shared:
        samples = torch.tensor(old.weight_samples[key]), torch.tensor(new.weight_samples[key])
        if not torch.allclose(*samples, rtol=_BFLOAT16_STEP, atol=1e-6):
            return "it has other weights"
    unshared = old.weight_samples.keys() ^ new.weight_samples.keys()
    if any(key.endswith(".bias") and f"{key.removesuffix('.bias')}.weight" in shared for key in unshared):
        return "it has other biases, as after merging an adapter"
    if not shared and old.model_type != new.model_type:
        return f"it is a {new.model_type} and not a {old.model_type!r}"
    names = fitted.base_model_name_or_path, given.base_model_name_or_path
    # A local copy has another name too, so names count only on the Hub or when the weights cannot be seen.
    names_count = all(map(is_hub_id, names)) or (all(names) and not shared)
    if names_count and len({str(name).rpartition("/")[2].lower() for name in names}) > 1:
        return f"it is {names[1]!r}"
    return None


def _sample_weights(core: Core, layout: Layout) -> dict[str, tuple[float, ...]]:
    """Four numbers from each tensor of three blocks. Experts, and packed or offloaded tensors, are skipped."""
    samples = {}
    blocks = layout.blocks(core)
    for layer in sorted({0, layout.depth // 2, layout.depth - 1}):
        named = list(blocks[layer].named_parameters())
        own = [entry for entry in named if "lora_" not in entry[0] and "experts." not in entry[0]]
        lora = [entry for entry in named if "lora_B" in entry[0]]
        for key, weight in [*own, *lora[:1]]:
            if is_plain(weight) and weight.numel() >= 4:
                values = weight.detach().flatten()[:4].float().nan_to_num().tolist()
                samples[f"{layer}.{key.replace('.base_layer', '')}"] = tuple(float(f"{x:.5g}") for x in values)
    return samples


def warn_of_other_type(hint: str | None, base: Base) -> None:
    """A hint has transformers' name for a type of model, or llama.cpp's, which is coarser."""

    def family(name: str) -> str:
        name = re.sub(r"[-_]|text$", "", name.lower())
        return _LLAMA_CPP_NAMES.get(name, name)

    if hint is not None and family(hint) != family(actual := base.signature.model_type):
        warnings.warn(
            f"The vector's file says that it was made for a {hint[:60]!r} model, and this one is a {actual!r}. "
            "A vector means nothing on another model than its own, even one of the same width.",
            stacklevel=2,
        )
