"""Open what a command's arguments name: data, models and adapters."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_icv.adapter.model import SteeredModelForCausalLM
from hf_icv.adapter.storage import read_adapter
from hf_icv.data.files import SUFFIXES, FileOptions
from hf_icv.data.pairs import pairs_in, read_pairs
from hf_icv.data.statements import read_statements, read_texts, statements_in, texts_in
from hf_icv.data.structured import load_dataset
from hf_icv.hub.base_model import check_lora, load_base_model, load_base_tokenizer
from hf_icv.hub.fetch import Source, check_remote_reference
from hf_icv.hub.format import CONFIG_NAME, MAX_TEXT_BYTES, MODEL_TYPE, read_config
from hf_icv.models.identity import Base, is_hub_id


@dataclass(frozen=True)
class Reader:
    """How to read a file or a Hub data set."""

    no_header: bool = False
    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | None = None
    split: str = "train"
    subset: str | None = None

    def pairs(self, name: str, source: str | None, target: str | None, prompt: str | None) -> list[tuple[Any, ...]]:
        if _is_dataset(name):
            return pairs_in(load_dataset(name, self.split, self.subset), source, target, prompt)
        return read_pairs(name, source=source, target=target, prompt=prompt, **self._options())

    def statements(
        self, name: str, text: str | None = None, label: str | None = None
    ) -> tuple[list[str], list[int | None]]:
        if _is_dataset(name):
            return statements_in(load_dataset(name, self.split, self.subset), text, label)
        return read_statements(name, text=text, label=label, **self._options())

    def texts(self, name: str, role: str, column: str | None = None) -> list[str]:
        if _is_dataset(name):
            return texts_in(load_dataset(name, self.split, self.subset), role, column)
        return read_texts(name, role, column, self._options())

    def _options(self) -> FileOptions:
        header = False if self.no_header else None
        return FileOptions(header=header, encoding=self.encoding, delimiter=self.delimiter, sheet=self.sheet)


def _is_dataset(name: str) -> bool:
    """A mistyped file name is not sent to the Hub."""
    return (
        "/" in name and is_hub_id(name) and Path(name).suffix.lower() not in SUFFIXES and not Path(name).parent.exists()
    )


def placement(device: str, dtype: str) -> dict[str, Any]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        chosen = (accelerator or torch.device("cpu")) if device == "auto" else torch.device(device)
    except RuntimeError:
        raise ValueError(f"--device {device} is not a device. Use auto, cpu, cuda, cuda:1 or mps.") from None
    if chosen.type != "cpu":
        if chosen.index is None and "LOCAL_RANK" in os.environ:  # one device for each process of a launched job
            chosen = torch.device(chosen.type, int(os.environ["LOCAL_RANK"]))
        present = accelerator is not None and accelerator.type == chosen.type
        if not present or (chosen.index or 0) >= torch.accelerator.device_count():
            raise ValueError(f"--device {device} is not available on this machine. Use --device auto.")
    # Most CPUs emulate half precision, several times slower than float32.
    return {"device_map": chosen, "dtype": "float32" if (dtype, chosen.type) == ("auto", "cpu") else dtype}


def load_model(name: str, revision: str | None, device: str, dtype: str) -> tuple[Any, Any, str | None]:
    """A base model, its tokenizer, and the commit that they came from."""
    where = placement(device, dtype)
    source = Source(name, revision=revision)
    config = source.find(CONFIG_NAME, MAX_TEXT_BYTES)
    if config is None or read_config(config).get("model_type") == MODEL_TYPE:
        raise ValueError(f"{name} is not a base model. --model takes a causal LM, such as openai-community/gpt2.")
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    tokenizer = AutoTokenizer.from_pretrained(name, **options)
    return AutoModelForCausalLM.from_pretrained(name, **options, **where), tokenizer, source.commit


def load_with_lora(name: str, revision: str | None, device: str, dtype: str) -> tuple[Any, Any]:
    """A whole model, or a LoRA adapter on its base, and the tokenizer."""
    source = Source(name, revision=revision)
    path = source.find("adapter_config.json", MAX_TEXT_BYTES)
    if path is None:
        return load_model(name, revision, device, dtype)[:2]
    check_lora(source, "Merge it into its base with peft, and give that model's folder.")
    base = str(read_config(path).get("base_model_name_or_path"))
    check_remote_reference(base, None, source)
    model, tokenizer, _ = load_model(base, None, device, dtype)

    from peft import PeftModel

    return PeftModel.from_pretrained(model, name, revision=source.commit, is_trainable=True).eval(), tokenizer


def load_base(base: Base, source: Source, model: str | None, device: str, dtype: str) -> tuple[Any, Any]:
    """The model and tokenizer that an adapter or probe names, unless `model` names another."""
    if model is not None:
        return load_model(model, None, device, dtype)[:2]
    return load_base_model(base, source, **placement(device, dtype)), load_base_tokenizer(base, source)


def load_adapter(
    name: str, revision: str | None, model: str | None, device: str, dtype: str
) -> tuple[SteeredModelForCausalLM, Any]:
    source = Source(name, revision=revision)
    config, vector = read_adapter(source)
    base, tokenizer = load_base(config.base(), source, model, device, dtype)
    return SteeredModelForCausalLM(base, config, vector), tokenizer
