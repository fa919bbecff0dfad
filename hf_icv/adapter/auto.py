"""Teach transformers' Auto classes, and so `pipeline`, to load an adapter."""

import os
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from hf_icv.adapter.config import SteeringConfig
from hf_icv.adapter.model import KINDS
from hf_icv.adapter.storage import read_stored
from hf_icv.hub.base_model import load_base_tokenizer
from hf_icv.hub.fetch import Source, take_hub_options
from hf_icv.hub.format import MODEL_TYPE
from hf_icv.models.chat import with_template_kwargs
from hf_icv.models.core import Tokenizer


class BaseModelTokenizer:
    """Stands in for an adapter's tokenizer class and hands out the base model's, so adapters stay small."""

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], **kwargs: Any) -> Tokenizer:
        source = Source(name, **take_hub_options(kwargs))
        options = {key: value for key, value in kwargs.items() if not key.startswith("_")}
        stored = read_stored(source)
        return with_template_kwargs(load_base_tokenizer(stored, source, **options), stored.chat_template_kwargs)


def register() -> None:
    AutoConfig.register(MODEL_TYPE, SteeringConfig, exist_ok=True)
    for kind in KINDS:
        kind.task.auto_class.register(SteeringConfig, kind, exist_ok=True)
    AutoTokenizer.register(SteeringConfig, BaseModelTokenizer, exist_ok=True)
