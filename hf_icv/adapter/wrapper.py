"""Named adapters on one model: PEFT's verbs, and passing everything else through to the base."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

from torch import nn

from hf_icv.adapter.arguments import BASE
from hf_icv.adapter.config import SteeringConfig
from hf_icv.adapter.slot import Slot
from hf_icv.models.identity import check_same_model, describe
from hf_icv.models.layout import find_layout, input_device, require_head, unwrap
from hf_icv.steering.rules import RuleName
from hf_icv.steering.runtime import Runtime
from hf_icv.steering.vector import SteeringVector

_BASE_SETTINGS = ("config", "generation_config")
_MISPLACED = ("strength", "steering_strength", "scale", "decay", "rule")
_CONTINUOUS_BATCHING = ("generate_batch", "init_continuous_batching", "continuous_batching_context_manager")


class AdapterHost(nn.Module):
    """Holds the base model and its adapters. `SteeredModelForCausalLM` adds running and sharing."""

    base_model: Any

    def __init__(
        self, model: nn.Module, config: SteeringConfig, vector: SteeringVector, adapter_name: str = "default"
    ) -> None:
        super().__init__()
        if isinstance(getattr(model, "_orig_mod", model), AdapterHost):
            raise TypeError("This model is already steered. Use its add_adapter, or wrap its get_base_model().")
        if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
            raise ValueError("This PeftModel adds virtual tokens, which shift every position. Use a LoRA base.")
        self._blocks = _checked_config(config).blocks
        self._layout = find_layout(model, self._blocks)
        require_head(model, "Steering")
        self.training = model.training
        self.base_model = model
        self.steering = nn.Module()
        self._slots: dict[str, Slot] = {}
        self._disablers: list[object] = []
        self._runtime: Runtime | None = None
        self.add_adapter(adapter_name, config, vector)
        self._active = [adapter_name]
        self._runtime = Runtime(model, self._layout)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "base_model" or name.startswith("__"):
                raise
        return _refuse_continuous_batching if name in _CONTINUOUS_BATCHING else getattr(self.base_model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _BASE_SETTINGS:
            setattr(unwrap(self.base_model), name, value)
        elif name in _MISPLACED:
            raise AttributeError(
                f"Setting {name} on the model would do nothing. Edit steering_config[name], or pass "
                "steering_strength to a call."
            )
        else:
            super().__setattr__(name, value)

    @property
    def steering_config(self) -> Mapping[str, SteeringConfig]:
        """Each adapter's config. An edit to one takes effect on the next call."""
        return MappingProxyType({name: slot.config for name, slot in self._slots.items()})

    @property
    def steering_vector(self) -> Mapping[str, SteeringVector]:
        """Each adapter's vector."""
        return MappingProxyType({name: slot.vector for name, slot in self._slots.items()})

    @property
    def active_adapters(self) -> list[str]:
        return list(self._active)

    def add_adapter(self, name: str, config: SteeringConfig, vector: SteeringVector) -> None:
        """Add an adapter with a copy of `config`. As in PEFT, it is not active until `set_adapter`."""
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name) or name == BASE:
            raise ValueError(f"{name!r} cannot name an adapter. Use letters, digits, '_' and '-', and not {BASE!r}.")
        if name in self._slots:
            raise ValueError(f"There is already an adapter {name!r}. Choose another name, or delete it first.")
        if _checked_config(config).blocks not in (None, self._layout.path):
            raise ValueError(f"The config has blocks={config.blocks!r}, but this model steers {self._layout.path!r}.")
        base = describe(self.base_model, self._layout)
        if config.signature is not None:
            check_same_model(config.base(), base, "adapter")
        config = config.bound_to(base)
        config.blocks = self._blocks
        config.belong_to(vector)
        self._slots[name] = Slot(config, vector, self._layout).to(input_device(self.base_model))
        self.steering.add_module(_module_name(name), self._slots[name])

    def set_adapter(self, names: str | Sequence[str]) -> None:
        """Make these the active adapters. They must share a rule."""
        names = list(dict.fromkeys([names] if isinstance(names, str) else names))
        if names:
            self._shared_rule(names)
        self._active = names

    def delete_adapter(self, name: str) -> None:
        """Remove an adapter. As in PEFT, another one becomes active if it was the only active one."""
        self._slot(name)
        del self._slots[name]
        delattr(self.steering, _module_name(name))
        if name in self._active:
            self._active = [other for other in self._active if other != name] or list(self._slots)[:1]

    @contextmanager
    def disable_adapter(self) -> Iterator[None]:
        """Switch steering off within a `with` block, in every thread. For one call, use strength 0."""
        self._disablers.append(token := object())
        try:
            yield
        finally:
            self._disablers.remove(token)

    def get_base_model(self) -> Any:
        """The model that was wrapped. Called directly, it is not steered."""
        return self.base_model

    def unload(self) -> Any:
        """Remove every hook and return the base model. This wrapper cannot run afterwards."""
        if self._runtime is not None:
            self._runtime.close()
        self._runtime = None
        return self.base_model

    def _live_runtime(self) -> Runtime:
        if self._runtime is None:
            raise RuntimeError("This model was unloaded. Use the model that unload() returned, or wrap it again.")
        return self._runtime

    def _slot(self, name: str) -> Slot:
        if name not in self._slots:
            raise ValueError(f"There is no adapter {name!r}. Choose from {list(self._slots)}.")
        return self._slots[name]

    def _only_active(self, name: str | None) -> str:
        if name is None and len(self._active) != 1:
            raise ValueError(f"The active adapters are {self._active}. Choose one with adapter_name=.")
        return self._active[0] if name is None else name

    def _shared_rule(self, names: Sequence[str]) -> RuleName:
        rules = {name: self._slot(name).config.rule for name in names}
        if len(set(rules.values())) > 1:
            raise ValueError(f"Adapters that act together must share a rule, but they have {rules}.")
        return rules[names[0]]


def _module_name(adapter: str) -> str:
    """With a prefix, so that an adapter may be called "train" or "type" like a module's methods."""
    return f"adapter_{adapter}"


def _checked_config(config: SteeringConfig) -> SteeringConfig:
    if not isinstance(config, SteeringConfig):
        raise TypeError(f"config must be a SteeringConfig, not {type(config).__name__}. It comes before the vector.")
    return config


def _refuse_continuous_batching(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        "Continuous batching runs in a thread of its own, where the output would not be steered. "
        "Use generate on a padded batch."
    )
