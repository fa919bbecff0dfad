"""Record which model an adapter or probe was fitted on, and compare another model with the record."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, get_args
from weakref import WeakKeyDictionary

import torch
from huggingface_hub import utils as hub_utils
from pydantic import Field
from torch import Tensor, nn
from transformers import CONFIG_MAPPING

from hf_icv.backbone.core import Core, Model, input_device, unwrap
from hf_icv.backbone.layout import Layout
from hf_icv.backbone.weights import cached_commit, has_peft_adapter, is_plain
from hf_icv.records import Count, Name, Record, optional

Dtype = Literal["float32", "bfloat16", "float16", "float64"]

_BFLOAT16_STEP = 2**-7  # so that loading the same weights in another dtype is no difference

_LLAMA_CPP_NAMES = {
    "mistral": "llama",
    "mixtral": "llama",
    "phi": "phi2",
    "cohere": "commandr",
    "gptbigcode": "starcoder",
    "ministral": "llama",
    "ministral3": "llama",
    "mistral3": "llama",
    "deepseekv2": "deepseek2",
    "deepseekv3": "deepseek2",
    "olmo3": "olmo2",
    "granitemoehybrid": "granitehybrid",
    "falconmamba": "mamba",
    "glm": "chatglm",
    "qwen25vl": "qwen2vl",
}
# The mean correlation of sampled weights. Models that were trained apart lie within about 0.15 of 0.
_RELATED = 0.5
IF_MEANT = "If you mean it, pass allow_other_model=True (--allow-other-model on the command line)."

_commits: WeakKeyDictionary[Core, str | None] = WeakKeyDictionary()


class Signature(Record):
    """Identifies a base model by its shape and a few of its weights, whatever its name. It is `config.signature`."""

    model_type: str
    hidden_size: Count
    depth: Count
    dtype: Dtype | None
    has_lora: bool
    """Whether the model has a LoRA, or any other PEFT adapter."""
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


def check_same_model(fitted: Base, given: Base, what: str, *, allow_other: bool = False) -> None:
    """Refuse a model that is neither the fitted one, nor a fine-tuned or quantized copy of it."""
    old, new = fitted.signature, given.signature
    origin = f"The {what} was fitted on {repr(name) if (name := fitted.base_model_name_or_path) else 'a local model'}"
    if (old.hidden_size, old.depth) != (new.hidden_size, new.depth):
        raise ValueError(
            f"{origin}, of width {old.hidden_size} and depth {old.depth}, but this model has width "
            f"{new.hidden_size} and depth {new.depth}. Use that base model, or fit again on this one."
        )
    if not is_same_type(old.model_type, new.model_type):
        difference = f"it is a {new.model_type}, and not a {old.model_type!r}"
    elif _correlation(old, new) < _RELATED:
        difference = "its weights are unrelated"
    else:
        return
    if not allow_other:
        raise ValueError(
            f"{origin}, and this is another model: {difference}. A direction means nothing there, even at the same "
            f"width, so fit again on this one. {IF_MEANT}"
        )


def is_same_type(first: str, second: str) -> bool:
    """A model with a vision tower, and its language model alone, count as one."""
    return first.removesuffix("_text") == second.removesuffix("_text")


def has_same_weights(fitted: Base, given: Base) -> bool:
    """As far as the samples show, and whatever the dtype."""
    old, new = fitted.signature.weight_samples, given.signature.weight_samples
    shared = old.keys() & new.keys()
    merged_bias = any(
        key.endswith(".bias") and f"{key.removesuffix('.bias')}.weight" in shared for key in old.keys() ^ new.keys()
    )
    return (
        fitted.signature.has_lora == given.signature.has_lora
        and not merged_bias
        and all(torch.allclose(Tensor(old[key]), Tensor(new[key]), rtol=_BFLOAT16_STEP, atol=1e-6) for key in shared)
    )


def _correlation(old: Signature, new: Signature) -> float:
    """The mean over the tensors that both have. One that is constant, as a new norm's weight is, tells nothing."""
    shared = [key for key in old.weight_samples.keys() & new.weight_samples.keys() if "lora_" not in key]
    pairs = (torch.tensor([old.weight_samples[key], new.weight_samples[key]], dtype=torch.float64) for key in shared)
    found = [float(pair.corrcoef()[0, 1]) for pair in pairs if (pair.amax(dim=1) > pair.amin(dim=1)).all()]
    return sum(found) / len(found) if found else 1.0


def _sample_weights(core: Core, layout: Layout) -> dict[str, tuple[float, ...]]:
    """Four numbers from each tensor of three blocks, but for those of experts."""
    blocks = layout.blocks(core)
    return {
        f"{layer}.{key.replace('.base_layer', '')}": tuple(float(f"{x:.5g}") for x in values.nan_to_num().tolist())
        for layer in sorted({0, layout.depth // 2, layout.depth - 1})
        for key, values in _first_numbers(blocks[layer], core)
    }


def _first_numbers(block: nn.Module, core: Core) -> Iterator[tuple[str, Tensor]]:
    named = list(block.named_parameters())
    own = [entry for entry in named if "lora_" not in entry[0] and "experts." not in entry[0]]
    lora = [entry for entry in named if "lora_B" in entry[0]]
    for key, weight in [*own, *lora[:1]]:
        if is_plain(weight) and weight.numel() >= 4:
            yield key, weight.detach().flatten()[:4].float()
    for key, module in block.named_modules():
        is_linear = hasattr(module, "in_features") and not any(module.children())
        if is_linear and not re.search(r"lora_|experts\.", key) and not is_plain(getattr(module, "weight", None)):
            with suppress(RuntimeError):  # a kernel that does not take so small a batch
                yield f"{key}.weight", _first_by_running(module, core)


@torch.no_grad()
def _first_by_running(linear: Any, core: Core) -> Tensor:
    """However a linear map is quantized or offloaded, unit vectors bring out its columns."""
    device = next((each.device for each in linear.state_dict().values() if not each.is_meta), input_device(core))
    units = torch.eye(5, linear.in_features, dtype=core.dtype, device=device)
    units[4] = 0  # which gives the bias
    outputs: Tensor = linear(units).float()
    columns = outputs[:4] - outputs[4]
    was_transposed = getattr(getattr(linear, "source_cls", None), "__name__", None) == "Conv1D"
    return columns[0, :4] if was_transposed else columns[:, 0]


def check_model_hint(hint: str | None, base: Base) -> None:
    """A hint has transformers' name for a type of model, or llama.cpp's, which is coarser. Any other names none."""

    def family(name: str) -> str:
        name = re.sub(r"[-_]|text$", "", name.lower())
        return _LLAMA_CPP_NAMES.get(name, name)

    actual = base.signature.model_type
    if hint is not None and family(hint) != family(actual) and family(hint) in map(family, CONFIG_MAPPING.keys()):
        raise ValueError(
            f"The vector's file says that it was made for a {hint[:60]!r} model, and this one is a {actual!r}. "
            f"A vector means nothing on another model than its own, even one of the same width. {IF_MEANT}"
        )
