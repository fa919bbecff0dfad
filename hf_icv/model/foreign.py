"""Names from PEFT and transformers that would mislead on a steered model, and what to use in their place."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

from hf_icv.backbone.core import Model
from hf_icv.backbone.weights import has_peft_adapter

_STATUS = "Look at steering_config, active_adapters and print_trainable_parameters()."
_NO_PROMPT = "A steering adapter has no virtual tokens. Its tensors are in steering_vector."

PEFT_PROPERTIES = {
    "peft_config": "Use steering_config. A TRL trainer that asks for it needs a ref_model.",
    "active_peft_config": "Use steering_config[active_adapter].",
    "base_model_torch_dtype": "Use dtype.",
    "modules_to_save": "Only steering_vector is trained and saved.",
}
PEFT_METHODS = {
    "merge_adapter": "Use merge_and_unload().",
    "unmerge_adapter": "merge_and_unload() cannot be undone. To pause steering, use disable_adapters().",
    "disable_adapter_layers": "Use disable_adapters().",
    "enable_adapter_layers": "Use enable_adapters().",
    "set_adapters": "Use set_adapter(names), or pass steering_strength={name: weight, ...} to a call.",
    "inject_adapter": "Use add_adapter(name, config, vector).",
    "enable_peft_hotswap": "Adapters can be swapped at any time, with load_adapter and set_adapter.",
    "prepare_model_for_gradient_checkpointing": "Use activation_checkpointing_enable().",
    "create_or_update_model_card": "save_pretrained writes the card.",
    "supports_lora_conversion": "export_adapter writes other formats.",
    "get_prompt": _NO_PROMPT,
    "get_prompt_embedding_to_save": _NO_PROMPT,
    "get_layer_status": _STATUS,
    "get_model_status": _STATUS,
    "healthcheck": _STATUS,
    "print_healthcheck": _STATUS,
}
_UNSTEERED = {
    "generate": "SteeredModel has forward alone. get_steered_model chooses a class that generates, if the base does.",
    **dict.fromkeys(
        ("generate_batch", "init_continuous_batching", "continuous_batching_context_manager"),
        "Continuous batching is steered on causal language models alone. Use generate on a padded batch.",
    ),
}


class CallableList(list[str]):
    """For `active_adapters`, which is a property in PEFT and a method in transformers."""

    def __call__(self) -> Self:
        return self


def attribute_of(base: Model, name: str) -> Any:
    """The base's attribute, unless it would go round the steering or speak of a PEFT adapter that is not there."""
    if name in _UNSTEERED and hasattr(base, name):
        return _refusal(f"The output of {name} would not be steered. {_UNSTEERED[name]}")
    advice = PEFT_PROPERTIES.get(name) or PEFT_METHODS.get(name)
    if advice is None or (has_peft_adapter(base) and hasattr(base, name)):
        return getattr(base, name)
    message = f"A steered model has no {name}. {advice}"
    if name in PEFT_PROPERTIES:
        raise AttributeError(message)
    return _refusal(message)


def _refusal(message: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(message)

    return refuse
