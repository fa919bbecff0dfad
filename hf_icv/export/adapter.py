"""`export_adapter`"""

import os
import warnings
from pathlib import Path
from typing import Literal, TypeAlias, Unpack, get_args

from hf_icv.adapter.shifts import constant_shift
from hf_icv.adapter.storage import read_adapter_or_probe
from hf_icv.adapter.wrapper import SteeredBase
from hf_icv.export.control_vector import write_control_vector
from hf_icv.export.lm_eval import write_steer_file
from hf_icv.hub.base_model import load_base_model
from hf_icv.hub.fetch import HubOptions, Source
from hf_icv.hub.save import check_new_file, new_file
from hf_icv.models.heads import SEQ2SEQ, head_of

Format: TypeAlias = Literal["gguf", "lm-eval"]


def export_adapter(
    adapter: SteeredBase | str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    format: Format,
    **options: Unpack[HubOptions],
) -> None:
    """Write a constant `"add"` adapter to a new file for llama.cpp (`"gguf"`) or `"lm-eval"`, exactly.

    Args:
        adapter: A steered model, whose active adapters are summed, or a saved adapter's or probe's folder or id.
            Only `"lm-eval"` then loads the base model, to learn the names of its blocks.
        options: Where to fetch a saved one from, as in `from_pretrained`.
    """
    path = Path(path)
    if format not in get_args(Format):
        raise ValueError(f"format must be one of {get_args(Format)}, not {format!r}.")
    check_new_file(path)
    if isinstance(adapter, SteeredBase):
        adapters = [(adapter.steering_config[name], adapter.steering_vector[name]) for name in adapter.active_adapters]
    else:
        source = Source(adapter, **options)
        adapters = [read_adapter_or_probe(source)]
    shift = constant_shift(adapters, f"The {format} format")
    base = adapters[0][0].base()
    if head_of(base.architecture) is SEQ2SEQ:
        raise ValueError(f"The {format} format steers one stack of blocks, and this adapter is for an encoder-decoder.")
    if base.signature.has_lora:
        warnings.warn(
            "The adapter was fitted on a model with a LoRA. Merge that into the model that you run.", stacklevel=2
        )

    with new_file(path) as whole:
        if format == "gguf":
            write_control_vector(shift, base.signature.model_type, whole)
        else:
            model = adapter if isinstance(adapter, SteeredBase) else load_base_model(base, source)
            write_steer_file(shift, model, base.blocks, whole)
