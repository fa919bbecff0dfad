"""Load a model that the user names, with its tokenizer, onto a device."""

from typing import Any

from transformers import AutoTokenizer

from hf_icv.hub.base_model import check_lora, load_base_model, load_base_tokenizer
from hf_icv.hub.fetch import Source, check_remote_reference
from hf_icv.hub.format import CONFIG_NAME, MAX_TEXT_BYTES, MODEL_TYPE, read_config
from hf_icv.models.core import Model, Tokenizer
from hf_icv.models.heads import head_for_checkpoint
from hf_icv.models.identity import Base
from hf_icv.models.placement import placement


def load_model(name: str, revision: str | None, device: str, dtype: str) -> tuple[Model, Tokenizer, str | None]:
    """A base model with the head that it was saved with, its tokenizer, and the commit that they came from."""
    where = placement(device, dtype)
    source = Source(name, revision=revision)
    config = source.find(CONFIG_NAME, MAX_TEXT_BYTES)
    if config is None or read_config(config).get("model_type") == MODEL_TYPE:
        raise ValueError(
            f"{name} is not a base model. --model takes a transformers model, such as openai-community/gpt2."
        )
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    tokenizer = AutoTokenizer.from_pretrained(name, **options)
    auto_class = head_for_checkpoint(read_config(config)).auto_class
    return auto_class.from_pretrained(name, **options, **where), tokenizer, source.commit


def load_with_lora(
    name: str, revision: str | None, device: str, dtype: str, *, merged: bool = False
) -> tuple[Model, Tokenizer]:
    """A whole model, or a LoRA adapter on its base or `merged` into it, and the tokenizer."""
    source = Source(name, revision=revision)
    path = source.find("adapter_config.json", MAX_TEXT_BYTES)
    if path is None:
        return load_model(name, revision, device, dtype)[:2]
    check_lora(source, "Merge it into its base with peft, and give that model's folder.")
    base = str(read_config(path).get("base_model_name_or_path"))
    check_remote_reference(base, None, source)
    model, tokenizer, _ = load_model(base, None, device, dtype)

    from peft import PeftModel

    tuned = PeftModel.from_pretrained(model, name, revision=source.commit, is_trainable=True).eval()
    return tuned.merge_and_unload() if merged else tuned, tokenizer


def load_base(base: Base, source: Source, model: str | None, device: str, dtype: str) -> tuple[Model, Tokenizer]:
    """The model and tokenizer that an adapter or probe names, unless `model` names another."""
    if model is not None:
        return load_model(model, None, device, dtype)[:2]
    return load_base_model(base, source, **placement(device, dtype)), load_base_tokenizer(base, source)
