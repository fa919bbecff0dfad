"""Make sure that a saved adapter would load as the model that it is now, though it holds none of the base."""

import copy
from contextlib import suppress
from pathlib import Path

from transformers import AutoConfig

from hf_icv.adapter.adapters import Adapter
from hf_icv.adapter.config import SteeringConfig
from hf_icv.adapter.merge import MERGED
from hf_icv.backbone.core import Core, Model, unwrap
from hf_icv.backbone.identity import describe, has_same_weights, is_hub_id, portable
from hf_icv.backbone.weights import fingerprint, folders_of, holds_lora, weight_differences
from hf_icv.store.format import CONFIG_NAME, read_config
from hf_icv.store.loading import check_base_config

_SAVE_THE_BASE = (
    "An adapter saves none of the base, so nothing was saved. Save the base with get_base_model().save_pretrained, "
    "and its tokenizer beside it, and give that place as the config's base_model_name_or_path. Or set that to None, "
    "and load with from_pretrained(model, id)."
)
# What changes a model's outputs and none of its weights' names. Other settings, such as the pad token, often change.
_SETTINGS = ("rope_parameters", "sliding_window", "num_hidden_layers", "num_experts_per_tok")


def config_to_save(adapter: Adapter, model: Model) -> SteeringConfig:
    """The adapter's config, with the base as it is now. It raises if the places that it names hold another model."""
    config, core, present = adapter.config, unwrap(model), describe(model, adapter.layout)
    changed = fingerprint(core).changes_since(adapter.base_when_added)
    if changed or not has_same_weights(config.base(), present):
        config = copy.deepcopy(config)
        config.signature = present.signature
        config.forget_measurements()
    if config.base_model_name_or_path is not None:
        if present.signature.has_lora:
            _check_lora(config, core)
        _check_base(config, core, set() if present.signature.has_lora else changed)
    return config


def _check_lora(config: SteeringConfig, core: Core) -> None:
    folders = folders_of(name, config.lora_revision) if (name := config.lora_name_or_path) else []
    if name is None:
        problem = "that the config does not name"
    elif not any(holds_lora(core, folder) for folder in folders) and (folders or not is_hub_id(name)):
        problem = f"whose weights are not those in {name!r}"
    else:
        return
    raise ValueError(
        f"The base has a LoRA, or another of peft's adapters, {problem}, so it would be lost. Nothing was saved. Save "
        "it with get_base_model().save_pretrained, and give that place as the config's lora_name_or_path."
    )


def _check_base(config: SteeringConfig, core: Core, changed: set[str]) -> None:
    """Against the files that are on this machine. Where they cannot tell, by what has `changed` since wrapping."""
    name = str(config.base_model_name_or_path)
    folders = [each for each in folders_of(name, config.base_revision) if (each / CONFIG_NAME).is_file()]
    if not folders and not is_hub_id(name):
        raise ValueError(f"There is no model in {name!r}, which the config names as the base. {_SAVE_THE_BASE}")
    for folder in folders:
        check_base_config(name, read_config(folder / CONFIG_NAME), config.base())
    weights = [weight_differences(core, folder) for folder in folders]
    found = [[*(names or ()), *_other_settings(core, folder)] for names, folder in zip(weights, folders, strict=True)]
    if found and all(found):
        raise ValueError(
            f"The base is not the model in {name!r}: its {found[0][0]} is new or has changed. {_SAVE_THE_BASE}"
        )
    compared = any(names is not None for names in weights)
    unseen = {each for each in changed if not compared or "experts" in each}  # those are stored in another form
    if portable(name) == portable(core.name_or_path) and (unseen or (not compared and _has_new_head(core))):
        problem = "has changed since it was wrapped" if unseen else "has a new head"
        raise ValueError(f"The base {problem}, so it is not the model in {name!r}. {_SAVE_THE_BASE}")


def _other_settings(core: Core, folder: Path) -> list[str]:
    found = [MERGED] if getattr(core.config, MERGED, None) != read_config(folder / CONFIG_NAME).get(MERGED) else []
    with suppress(ValueError):  # the model has code of its own
        stored = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if type(stored) is type(core.config):
            old, new = (config.get_text_config(decoder=True) for config in (stored, core.config))
            found += [key for key in _SETTINGS if getattr(old, key, None) != getattr(new, key, None)]
    return found


def _has_new_head(core: Core) -> bool:
    name, saved_as = type(core).__name__, core.config.architectures
    return name.endswith(("Classification", "QuestionAnswering")) and bool(saved_as) and name not in (saved_as or ())
