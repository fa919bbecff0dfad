"""Load a base model and its tokenizer: the one that an adapter or probe names, or one that the user does."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from transformers import AutoTokenizer

from hf_icv.auto_loading import MODEL_TYPE
from hf_icv.backbone.core import Model
from hf_icv.backbone.devices import placement
from hf_icv.backbone.heads import CAUSAL, GENERATING, Head, generating_head, head_for_checkpoint, head_of
from hf_icv.backbone.identity import Base, is_same_type
from hf_icv.backbone.tasks import DEPTH_NAMES
from hf_icv.store.fetch import Source, check_remote_reference
from hf_icv.store.format import CONFIG_NAME, MAX_TEXT_BYTES, read_config
from hf_icv.tokens.tokenizing import Tokenizer

_SHARED_OPTIONS = ("token", "cache_dir", "local_files_only", "force_download")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_WIDTHS = ("hidden_size", "n_embd", "d_model")
_DEPTHS = (*DEPTH_NAMES, "n_layer", "n_layers")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_ATTACH = "Load the base model yourself, and use from_pretrained(model, id)."
# Those that peft loads from the one weights file. Others compile code, or follow paths in their config.
_PLAIN_PEFT_TYPES = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "VERA")


def load_base_model(base: Base, source: Source, head: Head | None = None, **kwargs: Any) -> Model:
    """`kwargs` are the caller's. The stored config supplies names, revisions and defaults for `head` and the dtype."""
    if base.signature.has_lora and base.lora_name_or_path is None:
        raise ValueError(
            f"{source} was made on a model with a LoRA adapter, or another of peft's, that it does not name. {_ATTACH}"
        )
    repo, lora = _checked_base(base, source), None
    if base.lora_name_or_path is not None:
        check_remote_reference(base.lora_name_or_path, base.lora_revision, source)
        lora = Source(base.lora_name_or_path, revision=base.lora_revision, **_shared_options(source))
        check_lora(lora, _ATTACH)
    if not source.is_local:
        _require_safetensors(repo, source)
        kwargs["use_safetensors"] = True

    head = head or head_of(base.architecture) or CAUSAL
    head = generating_head(base.signature.model_type, head) if head in GENERATING else head
    dtype = kwargs.pop("torch_dtype", None) or kwargs.get("dtype")
    kwargs["dtype"] = (base.signature.dtype or "auto") if dtype in (None, "auto") else dtype
    kwargs["trust_remote_code"] = bool(kwargs.get("trust_remote_code"))
    model: Model = head.auto_class.from_pretrained(repo.name, **_base_options(repo, _WEIGHTS), **kwargs)
    if lora is None:
        return model

    from peft import PeftModel  # slow to import, and few adapters need it

    # By its folder, since peft would ask the Hub again, and has no cache to fall back on.
    weights = cast(Path, lora.find("adapter_model.safetensors", sys.maxsize))
    return PeftModel.from_pretrained(model, weights.parent)


def load_base_tokenizer(base: Base, source: Source, auto_class: Any = AutoTokenizer, **kwargs: Any) -> Any:
    """The base's tokenizer, or with `AutoProcessor` its processor."""
    kwargs["trust_remote_code"] = bool(kwargs.get("trust_remote_code"))
    repo = _checked_base(base, source)
    loaded = auto_class.from_pretrained(repo.name, **_base_options(repo, _VOCABULARIES), **kwargs)
    tokenizer = getattr(loaded, "tokenizer", loaded)
    if getattr(tokenizer, "pad_token", "") is None:  # a pipeline cannot batch without one
        tokenizer.pad_token = tokenizer.eos_token
    return loaded


def check_is_base(repo: Source, base: Base) -> None:
    """Refuse a Hub repo that would not load as this base."""
    path = repo.find(CONFIG_NAME, MAX_TEXT_BYTES)
    check_base_config(repo.name, read_config(path) if path else {}, base)
    if not repo.has(*_WEIGHTS):
        raise ValueError(f"The base {repo.name!r} has no weights in safetensors, and hf_icv loads no pickle.")


def check_base_config(name: str, config: Mapping[str, Any], base: Base) -> None:
    """Refuse the `config.json` of a model of another type or size."""
    signature = base.signature
    if config.get("model_type") in (None, MODEL_TYPE):
        raise ValueError(f"The base {name!r} is not a model.")
    types = [config["model_type"], *(part["model_type"] for part in config.values() if _is_config(part))]
    if len(types) == 1 and base.blocks is None:  # the parts of a larger model leave out their default sizes
        for what, size, keys in (("width", signature.hidden_size, _WIDTHS), ("depth", signature.depth, _DEPTHS)):
            if (sizes := [config[key] for key in keys if key in config]) and size not in sizes:
                raise ValueError(f"The base {name!r} has {what} {sizes[0]}, and not {size}.")
    if not any(is_same_type(signature.model_type, str(each)) for each in types):
        raise ValueError(f"The base {name!r} is a {types[0]}, and this was made on a {signature.model_type}.")


def check_lora(repo: Source, cure: str) -> None:
    """Refuse a PEFT adapter whose loading could unpickle or import something. `cure` ends the message."""
    path = repo.find("adapter_config.json", MAX_TEXT_BYTES)
    config = read_config(path) if path else {}
    # `megatron_config` makes peft import a module that the config names.
    plain = config.get("peft_type") in _PLAIN_PEFT_TYPES and not config.get("megatron_config")
    if not (plain and repo.has("adapter_model.safetensors")):
        kinds = ", ".join(_PLAIN_PEFT_TYPES[1:])
        raise ValueError(f"{repo.name!r} is not a plain LoRA (or {kinds}) with safetensors weights. {cure}")


def _is_config(value: Any) -> bool:
    return isinstance(value, dict) and "model_type" in value


def _shared_options(source: Source) -> dict[str, Any]:
    """`revision` and `subfolder` are the adapter's, and do not apply to its base."""
    return {name: value for name, value in source.options.items() if name in _SHARED_OPTIONS}


def _base_options(repo: Source, main_files: tuple[str, ...]) -> dict[str, Any]:
    """For transformers to load the commit that was checked, and not to wait for a Hub that is busy, down or gated."""
    offline = {"local_files_only": True} if repo.is_only_cached(*main_files) else {}
    return _shared_options(repo) | {"revision": repo.commit} | offline


def _checked_base(base: Base, source: Source) -> Source:
    name = base.base_model_name_or_path
    if name is None:
        raise ValueError(f"{source} was fitted on a model that was never saved. {_ATTACH}")
    check_remote_reference(name, base.base_revision, source)
    try:
        repo = Source(name, revision=base.base_revision, **_shared_options(source))
        config = repo.find(CONFIG_NAME, MAX_TEXT_BYTES)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"The base model of {source} is missing. {error} {_ATTACH}") from error
    if config is None or read_config(config).get("model_type") == MODEL_TYPE:
        raise ValueError(f"{source} names {name!r} as its base, which is not a model. {_ATTACH}")
    return repo


def _require_safetensors(repo: Source, source: Source) -> None:
    """Without them transformers would unpickle the weights, or send the token to a conversion service."""
    if not repo.has(*_WEIGHTS):
        raise ValueError(
            f"The base model {repo.name!r} has no safetensors weights, and hf_icv loads no pickle. {_ATTACH}"
        )
    # transformers would follow this file to whatever base it names, a local path included.
    if repo.seems_to_have("adapter_config.json"):
        raise ValueError(f"{source} names {repo.name!r} as its base, which holds a PEFT adapter. {_ATTACH}")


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
