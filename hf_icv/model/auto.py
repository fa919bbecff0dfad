"""Teach transformers' Auto classes, and so `pipeline`, to load an adapter."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from transformers import AutoConfig, AutoTokenizer
from wrapt import register_post_import_hook

from hf_icv.adapter.config import SteeringConfig
from hf_icv.adapter.storage import read_stored
from hf_icv.auto_loading import MODEL_TYPE
from hf_icv.model.kinds import KINDS
from hf_icv.model.pipelines import extend_pipelines
from hf_icv.store.fetch import Source, take_hub_options
from hf_icv.store.loading import load_base_tokenizer
from hf_icv.tokens.chat import with_template_kwargs


def register() -> None:
    AutoConfig.register(MODEL_TYPE, SteeringConfig, exist_ok=True)
    for kind in KINDS:
        for head in kind.heads:
            loader = _stand_in(kind.__name__, partial(kind.from_pretrained, _head=head))
            head.auto_class.register(SteeringConfig, loader, exist_ok=True)
    _register_from_base(AutoTokenizer)
    register_post_import_hook(extend_pipelines, "transformers.pipelines.base")
    # Importing `AutoProcessor` takes seconds, so wait until someone else does.
    register_post_import_hook(
        lambda module: _register_from_base(module.AutoProcessor), "transformers.models.auto.processing_auto"
    )


def _register_from_base(auto_class: Any) -> None:
    loader = _stand_in(f"Base{auto_class.__name__}", partial(_load_from_base, auto_class))
    auto_class.register(SteeringConfig, loader, exist_ok=True)


def load_tokenizer(wrapped: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Add an adapter's template variables to what the `wrapped` loader gives.

    A `Trainer` checkpoint holds a tokenizer of its own, which an Auto class loads without asking our stand-in.
    """
    name = args[0] if args else kwargs.get("pretrained_model_name_or_path")
    options = take_hub_options(dict(kwargs))
    loaded = wrapped(*args, **kwargs)
    try:
        stored = read_stored(Source(str(name), **options | {"local_files_only": True, "force_download": False}))
    except (OSError, ValueError):  # it is no adapter
        return loaded
    return with_template_kwargs(loaded, stored.chat_template_kwargs)


def _stand_in(name: str, from_pretrained: Any) -> Any:
    """An Auto class wants a class to load with, and does not tell it who is asking. Pipelines go by its name."""
    return type(name, (), {"from_pretrained": staticmethod(from_pretrained)})


def _load_from_base(auto_class: Any, name: str | os.PathLike[str], **kwargs: Any) -> Any:
    """The base model's tokenizer or processor, so that adapters stay small."""
    source = Source(name, **take_hub_options(kwargs))
    config = SteeringConfig.from_stored(read_stored(source))
    config.take_overrides(kwargs)
    options = {key: value for key, value in kwargs.items() if not key.startswith("_") and key != "is_trainable"}
    loaded = load_base_tokenizer(config.base(), source, auto_class, **options)
    return with_template_kwargs(loaded, config.chat_template_kwargs)
