"""`SteeredBase`: what every kind of steered model does. PEFT's verbs, `forward`, saving and loading."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Self, Unpack

from huggingface_hub import CommitInfo
from torch import Tensor, nn

from hf_icv.adapter.adapters import AdapterSet, checked_config
from hf_icv.adapter.calls import Strength, frame_of_forward, plan_call, refuse_checkpointing
from hf_icv.adapter.config import SteeringConfig
from hf_icv.adapter.storage import read_adapter, read_adapter_or_probe, to_artifacts
from hf_icv.hub.base_model import load_base_model
from hf_icv.hub.fetch import HubOptions, Source, take_hub_options
from hf_icv.hub.push import PushOptions, push
from hf_icv.hub.save import check_destination, save
from hf_icv.models.core import Model, unwrap
from hf_icv.models.layout import find_layout
from hf_icv.models.tasks import Task
from hf_icv.reports.report import Report
from hf_icv.steering.hooks import SteeringHooks
from hf_icv.steering.vector import SteeringVector

_BASE_SETTINGS = ("config", "generation_config")
_MISPLACED = ("strength", "steering_strength", "scale", "decay", "rule")
_CONTINUOUS_BATCHING = ("generate_batch", "init_continuous_batching", "continuous_batching_context_manager")
# What transformers' loaders pass along about the adapter's own repo.
_LOADER_KEYWORDS = ("_from_auto", "_from_pipeline", "adapter_kwargs", "code_revision", "proxies")


class SteeredBase(nn.Module):
    """A base model, its adapters and the hooks that apply them. Other attributes are the base model's."""

    config_class = SteeringConfig
    task: ClassVar[Task]

    base_model: Model

    def __init__(
        self, model: Model, config: SteeringConfig, vector: SteeringVector, adapter_name: str = "default"
    ) -> None:
        super().__init__()
        layout = find_layout(model, checked_config(config).blocks)
        check_wrappable(model, self.task)
        self.training = model.training
        self.base_model = model
        self.steering = AdapterSet(layout, config.blocks)
        self.add_adapter(adapter_name, config, vector)
        self.set_adapter(adapter_name)
        self.steering_hooks = SteeringHooks(model, layout)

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
        return MappingProxyType({name: adapter.config for name, adapter in self.steering.roster.adapters.items()})

    @property
    def steering_vector(self) -> Mapping[str, SteeringVector]:
        """Each adapter's vector."""
        return MappingProxyType({name: adapter.vector for name, adapter in self.steering.roster.adapters.items()})

    @property
    def active_adapters(self) -> list[str]:
        return list(self.steering.roster.active)

    def add_adapter(self, name: str, config: SteeringConfig, vector: SteeringVector) -> None:
        """Add an adapter with a copy of `config`. As in PEFT, it is not active until `set_adapter`."""
        self.steering.add(name, config, vector, self.base_model)

    def load_adapter(self, model_id: str | os.PathLike[str], adapter_name: str, **options: Unpack[HubOptions]) -> None:
        """Add a saved adapter or probe. As in PEFT, it is not active until `set_adapter`."""
        self.add_adapter(adapter_name, *read_adapter_or_probe(Source(model_id, **options)))

    def set_adapter(self, names: str | Sequence[str]) -> None:
        """Make these the active adapters. They must share a rule."""
        self.steering.activate([names] if isinstance(names, str) else list(names))

    def delete_adapter(self, name: str) -> None:
        """Remove an adapter. As in PEFT, another one becomes active if it was the only active one."""
        self.steering.delete(name)

    @contextmanager
    def disable_adapter(self) -> Iterator[None]:
        """Switch steering off within a `with` block, in every thread. For one call, use strength 0."""
        with self.steering.disabled():
            yield

    def get_base_model(self) -> Model:
        """The model that was wrapped. Called directly, it is not steered."""
        return self.base_model

    def unload(self) -> Model:
        """Remove every hook and return the base model. Calls under way end steered, and no other can start."""
        self.steering_hooks.close()
        return self.base_model

    def forward(
        self,
        *args: Any,
        steering_strength: Strength = 1.0,
        adapter_names: Sequence[str] | None = None,
        prompt_length: int | Sequence[int] | Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """The base model's `forward`, steered.

        Args:
            steering_strength: Multiplies each active adapter's strength. One number, or one per row.
            adapter_names: One adapter per row instead of the active ones, with `"__base__"` for none.
            prompt_length: The column where the continuation starts, for all rows or for each. Each position
                then gets the λ that it had in `generate`. Without it, every position counts as prompt.
        """
        for name in ("strength", "logits_processor", "decay"):
            if name in kwargs:  # the base model would swallow it
                raise TypeError(f"forward takes no {name}. Pass steering_strength, and set a decay in the config.")
        inputs = self.task.tokens_of(args, kwargs)
        if inputs is None or inputs.ndim < 2:
            raise ValueError("forward needs input_ids of shape [rows, tokens], or inputs_embeds.")
        plan, frame = plan_call(self.steering, len(inputs), inputs.device, steering_strength, adapter_names), None
        if plan is not None:
            refuse_checkpointing(self.base_model)
            frame = frame_of_forward(plan, inputs, prompt_length, args, kwargs)
        with self.steering_hooks.following(plan, frame):
            return self.base_model(*args, **kwargs)

    def attach_evaluation(self, report: Report, *, samples: bool = False, adapter_name: str | None = None) -> None:
        """Put `evaluate`'s figures on the adapter's card, and with `samples` some prompts and outputs too.

        They are saved and pushed with the adapter for as long as its vector and settings stay the same.
        """
        adapter = self.steering.roster.pick(adapter_name)
        if report.adapter != adapter.config.settings.digest(adapter.vector, adapter.layout.depth):
            raise ValueError("The report is of another adapter, or of other settings. Evaluate this one again.")
        adapter.config.evaluation = report.for_card(samples=samples)

    @classmethod
    def from_pretrained(
        cls,
        model: Model | str | os.PathLike[str],
        model_id: str | os.PathLike[str] | None = None,
        adapter_name: str = "default",
        *,
        config: SteeringConfig | None = None,
        **kwargs: Any,
    ) -> Self:
        """`from_pretrained(id)` loads an adapter and its base; `from_pretrained(model, id)` attaches one.

        Args:
            config: Replaces the stored config. Keywords such as `strength=` replace one setting.
            revision, subfolder: Where the adapter is, within its repo.
            token, cache_dir, local_files_only, force_download: For the adapter and its base.
            kwargs: For loading the base model, such as `dtype` and `device_map`. `dtype` defaults to the one
                that the adapter was fitted in.
        """
        attach = isinstance(model, nn.Module)
        name = model_id if attach else model
        if attach == (model_id is None) or not isinstance(name, str | os.PathLike):
            raise TypeError("Call from_pretrained(id) to load the base model too, or from_pretrained(model, id).")
        for keyword in _LOADER_KEYWORDS:
            kwargs.pop(keyword, None)
        source = Source(name, **take_hub_options(kwargs))
        stored, vector = read_adapter(source)
        config = (stored if config is None else config).bound_to(stored.base())
        config.take_overrides(kwargs)
        if not isinstance(model, nn.Module):
            return cls(load_base_model(config.base(), source, cls.task, **kwargs), config, vector, adapter_name)
        if kwargs:
            raise TypeError(f"{list(kwargs)} cannot apply to a model that is already loaded. Leave them out.")
        return cls(model, config, vector, adapter_name)

    def save_pretrained(
        self,
        folder: str | os.PathLike[str],
        *,
        selected_adapters: Sequence[str] | None = None,
        safe_serialization: bool = True,
    ) -> None:
        """Save the adapters, never the base weights.

        One adapter goes in `folder` itself. Of several, `"default"` or else the first goes there, and each
        other one in a subfolder of its name, whichever are selected.
        """
        if not safe_serialization:
            raise ValueError("hf_icv writes safetensors alone, and no pickle. Leave safe_serialization out.")
        artifacts = to_artifacts(self.steering.roster, selected_adapters)
        for place in artifacts:
            check_destination(Path(folder, place), "steering")
        for place, artifact in artifacts.items():
            save(artifact, Path(folder, place))

    def push_to_hub(
        self, repo_id: str, *, selected_adapters: Sequence[str] | None = None, **options: Unpack[PushOptions]
    ) -> CommitInfo | None:
        """Upload what `save_pretrained` would write, in one commit.

        The options are `private`, `revision`, `commit_message`, `commit_description`, `create_pr`, `token`,
        and `base_model` for the Hub id of a base that was loaded from a folder.
        """
        return push(to_artifacts(self.steering.roster, selected_adapters), repo_id, **options)


def check_wrappable(model: Model, task: Task) -> None:
    """Refuse a model that is steered already, that shifts positions, or that is not of the task's kind."""
    if isinstance(getattr(model, "_orig_mod", model), SteeredBase):
        raise TypeError("This model is already steered. Use its add_adapter, or wrap its get_base_model().")
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise ValueError("This PeftModel adds virtual tokens, which shift every position. Use a LoRA base.")
    task.require(model, "Steering")


def _refuse_continuous_batching(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        "Continuous batching runs in a thread of its own, where the output would not be steered. "
        "Use generate on a padded batch."
    )
