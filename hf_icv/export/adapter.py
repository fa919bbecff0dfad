"""`export_adapter`"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypeAlias, Unpack, get_args

from hf_icv.adapter.merge import as_vector, constant_shift
from hf_icv.adapter.storage import read_adapter_or_probe
from hf_icv.backbone.core import Model
from hf_icv.backbone.devices import placement
from hf_icv.backbone.heads import SEQ2SEQ, head_of
from hf_icv.backbone.identity import check_same_model, describe
from hf_icv.backbone.layout import find_layout
from hf_icv.export.control_vector import write_control_vector
from hf_icv.export.lm_eval import write_steer_file
from hf_icv.export.lora import LoraFidelity, check_strengths, subfolder_of, write_loras
from hf_icv.model.wrapper import SteeredBase
from hf_icv.store.fetch import HubOptions, Source
from hf_icv.store.loading import load_base_model, load_base_tokenizer
from hf_icv.store.save import check_new_file, new_file
from hf_icv.tokens.chat import text_tokenizer
from hf_icv.tokens.prompts import Prompt
from hf_icv.tokens.tokenizing import Tokenizer

Format: TypeAlias = Literal["gguf", "lm-eval", "lora"]


def export_adapter(
    adapter: SteeredBase | str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    format: Format,
    model: Model | None = None,
    tokenizer: Tokenizer | None = None,
    prompts: Iterable[Prompt] | None = None,
    strengths: Iterable[float] | None = None,
    **options: Unpack[HubOptions],
) -> LoraFidelity | dict[float, LoraFidelity] | None:
    """Export an adapter that adds a constant vector, so that other programs can use it.

    Of a `"low-rank"` adapter, it exports the constant vector that was trained beside the edit.

    Args:
        adapter: A steered model, whose active adapters are summed, or the folder or id of a saved adapter or probe.
        path: The file or folder to write, which must not exist yet.
        format: `"gguf"` for llama.cpp and `"lm-eval"` are exact. `"lora"` writes a PEFT LoRA that approximates it.
        model, tokenizer: The base model and its tokenizer. By default, they are taken from the adapter if needed.
        prompts: For a LoRA, prompts like those that it will be used on, instead of the built-in ones.
        strengths: For a LoRA, write one for each of these multiples of the adapter, in subfolders such as
            `strength_0.5`. A server that holds them all has a dial.
        **options: The Hub options, for a saved adapter.

    Returns:
        For a LoRA, how close it is to the adapter, or with `strengths` that for each. Otherwise `None`.
    """
    path = Path(path)
    if format not in get_args(Format):
        raise ValueError(f"format must be one of {get_args(Format)}, not {format!r}.")
    if prompts is not None and format != "lora":
        raise ValueError(f"The {format} format is exact, and has no use for prompts.")
    if strengths is not None and format != "lora":
        raise ValueError(f"The {format} format takes no strengths, since the program that reads it can scale it.")
    dial = None if strengths is None else check_strengths(strengths)
    check_new_file(path)
    if isinstance(adapter, SteeredBase):
        adapters = adapter.steering.snapshot.contents(adapter.active_adapters)
        source, model = Source("."), adapter.get_base_model() if model is None else model
    else:
        source = Source(adapter, **options)
        adapters = [read_adapter_or_probe(source)]
    adapters = [as_vector(*each) for each in adapters]
    shift = constant_shift(adapters, f"The {format} format")
    config = adapters[0][0]
    base = config.base()
    if head_of(base.architecture) is SEQ2SEQ:
        raise ValueError(f"The {format} format steers one stack of blocks, and this adapter is for an encoder-decoder.")
    with new_file(path) as whole:
        if format == "gguf":
            write_control_vector(shift, base.signature.model_type, whole)
            return None
        if model is None:
            model = load_base_model(base, source, **(placement("auto", "auto") if format == "lora" else {}))
        check_same_model(
            base, describe(model, find_layout(model, base.blocks)), "adapter", allow_other=config.allow_other_model
        )
        if format == "lm-eval":
            write_steer_file(shift, model, base.blocks, whole)
            return None
        tokenizer = load_base_tokenizer(base, source) if tokenizer is None else tokenizer
        folders = {1.0: whole} if dial is None else {strength: whole / subfolder_of(strength) for strength in dial}
        found = write_loras(
            shift, config, model, text_tokenizer(tokenizer, config.chat_template_kwargs), prompts, folders
        )
        return found[1.0] if dial is None else found
