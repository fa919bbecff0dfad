"""Fold a constant shift into the biases of a model, in a form that stock transformers loads."""

import copy
import hashlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from hf_icv.models.core import Core, Model, unwrap
from hf_icv.models.identity import IF_MEANT
from hf_icv.models.layout import Layout
from hf_icv.models.projections import output_projection
from hf_icv.steering.vector import SteeringVector

MERGED = "merged_steering_vectors"
_KEEP = "Keep it as an adapter, or export it."


def note_merged(model: Model, vectors: Iterable[SteeringVector]) -> None:
    """In the model's config, so that the note is saved with it. Its weights look like those of any fine-tune."""
    config = unwrap(model).config
    setattr(config, MERGED, [*getattr(config, MERGED, ()), *map(_digest, vectors)])


def refuse_merged(model: Model, vector: SteeringVector) -> None:
    if _digest(vector) in getattr(unwrap(model).config, MERGED, ()):
        raise ValueError(
            f"This vector has been merged into this model, so it would act twice. Use the model as it is. {IF_MEANT}"
        )


def _digest(vector: SteeringVector) -> str:
    return hashlib.sha256(b"".join(row.numpy().tobytes() for row in vector.directions.values())).hexdigest()[:16]


def fold_into_biases(model: Model, layout: Layout, shifts: Mapping[int, Tensor]) -> None:
    """Every check comes before the first change, so a refusal leaves the model as it was."""
    core = unwrap(model)
    if model is not core or any("lora_" in name for name, _ in model.named_parameters()):
        raise ValueError("The base has a LoRA or another wrapper. Merge or remove that first, and wrap the result.")
    if getattr(model, "is_quantized", False) or any(weight.is_meta for weight in model.parameters()):
        raise ValueError("The base is quantized or offloaded. Load it whole and unquantized to merge into it.")
    names = {layer: output_projection(core, layout, layer, "no bias") for layer in shifts}
    flag, added = _bias_setting(core, {f"{name}.bias" for name in names.values()})

    if flag is not None:
        setattr(core.config.get_text_config(decoder=True), flag, True)
    for key, shape in added.items():
        module = model.get_submodule(key.removesuffix(".bias"))
        weight = module.get_parameter("weight")
        module.bias = nn.Parameter(weight.new_zeros(shape), requires_grad=weight.requires_grad)
    with torch.no_grad():
        for layer, name in names.items():
            bias = model.get_parameter(f"{name}.bias")
            bias.copy_(bias.float() + shifts[layer].to(bias.device))


def _bias_setting(model: Core, wanted: set[str]) -> tuple[str | None, dict[str, torch.Size]]:
    """The config flag to switch on, if any, for a reloaded model to have these biases, and all that it adds."""
    own = model.state_dict().keys()
    settings = model.config.get_text_config(decoder=True).to_dict()
    for flag in [None, *(name for name, value in settings.items() if "bias" in name and value is False)]:
        config = copy.deepcopy(model.config)
        if flag is not None:
            setattr(config.get_text_config(decoder=True), flag, True)
        with torch.device("meta"):
            reloaded = type(model)(config).state_dict()
        added = {key: value.shape for key, value in reloaded.items() if key not in own}
        if wanted <= reloaded.keys() and all(key.endswith(".bias") for key in added):
            return flag, added
    raise ValueError(
        f"{type(model).__name__} has no MLP output bias that a saved config can bring back, so a reloaded "
        f"model would lose the steering. {_KEEP}"
    )
