"""Load the base model and tokenizer that an adapter or probe names."""

from typing import Any

from transformers import AutoTokenizer

from hf_icv.hub.fetch import Source, check_remote_reference
from hf_icv.hub.format import CONFIG_NAME, MAX_TEXT_BYTES, MODEL_TYPE, read_config
from hf_icv.models.core import Model, Tokenizer
from hf_icv.models.identity import Base
from hf_icv.models.tasks import CAUSAL_LM, Task

_SHARED_OPTIONS = ("token", "cache_dir", "local_files_only", "force_download")
_ATTACH = "Load the base model yourself, and use from_pretrained(model, id)."


def load_base_model(base: Base, source: Source, task: Task = CAUSAL_LM, **kwargs: Any) -> Model:
    """`kwargs` are the caller's. The stored config supplies names, revisions and a default dtype, no more."""
    if base.signature.has_lora and base.lora_name_or_path is None:
        raise ValueError(f"{source} was fitted on a model with a LoRA adapter that it does not name. {_ATTACH}")
    shared = _shared_options(source)
    name = _checked_base(base, source)
    if base.lora_name_or_path is not None:
        check_remote_reference(base.lora_name_or_path, base.lora_revision, source)
        check_lora(Source(base.lora_name_or_path, revision=base.lora_revision, **shared), _ATTACH)
    if not source.is_local:
        _require_safetensors(name, base.base_revision, source)
        kwargs["use_safetensors"] = True

    dtype = kwargs.pop("torch_dtype", None) or kwargs.get("dtype")
    kwargs["dtype"] = (base.signature.dtype or "auto") if dtype in (None, "auto") else dtype
    kwargs["trust_remote_code"] = bool(kwargs.get("trust_remote_code"))
    model = task.load(name, revision=base.base_revision, **shared, **kwargs)
    if base.lora_name_or_path is None:
        return model

    from peft import PeftModel  # slow to import, and few adapters need it

    return PeftModel.from_pretrained(model, base.lora_name_or_path, revision=base.lora_revision, **shared)


def load_base_tokenizer(base: Base, source: Source, **kwargs: Any) -> Tokenizer:
    kwargs["trust_remote_code"] = bool(kwargs.get("trust_remote_code"))
    name = _checked_base(base, source)
    tokenizer: Tokenizer = AutoTokenizer.from_pretrained(
        name, revision=base.base_revision, **_shared_options(source), **kwargs
    )
    if tokenizer.pad_token is None:  # a pipeline cannot batch without one
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _shared_options(source: Source) -> dict[str, Any]:
    """`revision` and `subfolder` are the adapter's, and do not apply to its base."""
    return {name: value for name, value in source.options.items() if name in _SHARED_OPTIONS}


def _checked_base(base: Base, source: Source) -> str:
    name = base.base_model_name_or_path
    if name is None:
        raise ValueError(f"{source} was fitted on a model that was never saved. {_ATTACH}")
    check_remote_reference(name, base.base_revision, source)
    try:
        repo = Source(name, revision=base.base_revision, **_shared_options(source))
    except FileNotFoundError as error:
        raise FileNotFoundError(f"The base model of {source} is missing. {error} {_ATTACH}") from error
    config = repo.find(CONFIG_NAME, MAX_TEXT_BYTES)
    if config is None or read_config(config).get("model_type") == MODEL_TYPE:
        raise ValueError(f"{source} names {name!r} as its base, which is not a model. {_ATTACH}")
    return name


def _require_safetensors(name: str, revision: str | None, source: Source) -> None:
    """Without them transformers would unpickle the weights, or send the token to a conversion service."""
    repo = Source(name, revision=revision, **_shared_options(source))
    if not (repo.has("model.safetensors") or repo.has("model.safetensors.index.json")):
        raise ValueError(f"The base model {name!r} has no safetensors weights, and hf_icv loads no pickle. {_ATTACH}")
    # transformers would follow this file to whatever base it names, a local path included.
    if repo.has("adapter_config.json"):
        raise ValueError(f"{source} names {name!r} as its base, which holds a PEFT adapter. {_ATTACH}")


def check_lora(repo: Source, cure: str) -> None:
    """Refuse a PEFT adapter whose loading could unpickle or import something. `cure` ends the message."""
    path = repo.find("adapter_config.json", MAX_TEXT_BYTES)
    config = read_config(path) if path else {}
    # `megatron_config` makes peft import a module that the config names.
    plain = config.get("peft_type") == "LORA" and not config.get("megatron_config")
    if not (plain and repo.has("adapter_model.safetensors")):
        raise ValueError(f"{repo.name!r} is not a plain LoRA with safetensors weights. {cure}")
