"""`SteeredBase`: what every kind of steered model does. PEFT's verbs, `forward`, saving and loading."""

import copy
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, ClassVar, Self, Unpack, cast

from huggingface_hub import CommitInfo
from torch import Tensor, nn

from hf_icv.adapter import foreign
from hf_icv.adapter.adapters import AdapterSet, checked_config
from hf_icv.adapter.calls import Strength, frame_of_forward, plan_call, refuse_misspelt
from hf_icv.adapter.config import SteeringConfig
from hf_icv.adapter.merge import fold_into_biases
from hf_icv.adapter.shifts import constant_shift, weighted_sum
from hf_icv.adapter.storage import named_tensors, read_adapter, read_adapter_or_probe, save_artifacts, to_artifacts
from hf_icv.adapter.training import make_trainable
from hf_icv.hub.base_model import load_base_model
from hf_icv.hub.fetch import HubOptions, Source, take_hub_options
from hf_icv.hub.push import PushOptions, push
from hf_icv.models.core import Core, Model, unwrap
from hf_icv.models.heads import Head, head_of
from hf_icv.models.layout import find_layout
from hf_icv.models.tasks import task_of
from hf_icv.reports.report import Report
from hf_icv.steering.hooks import SteeringHooks
from hf_icv.steering.settings import SETTING_NAMES
from hf_icv.steering.vector import SteeringVector

_BASE_SETTINGS = ("config", "generation_config")
_MISPLACED = ("steering_strength", *SETTING_NAMES)
# What transformers' loaders pass along about the adapter's own repo.
_LOADER_KEYWORDS = ("_from_pipeline", "adapter_kwargs", "code_revision", "proxies")


class SteeredBase(nn.Module):
    """A base model, its adapters and the hooks that apply them. Other attributes are the base model's."""

    config_class = SteeringConfig
    heads: ClassVar[tuple[Head, ...]]
    """Their Auto classes load an adapter as this class. The first is the usual one."""

    base_model: Model

    def __init__(
        self, model: Model, config: SteeringConfig, vector: SteeringVector, adapter_name: str = "default"
    ) -> None:
        nn.Module.__init__(self)
        checked_config(config)
        self._check_wrappable(model)
        layout = find_layout(model, config.blocks)
        self.training = model.training
        self.base_model = model
        self.steering = AdapterSet(layout, config.blocks)
        self.add_adapter(adapter_name, config, vector)
        self.set_adapter(adapter_name)
        self.steering_hooks = SteeringHooks(model, layout)

    @classmethod
    def _takes(cls, core: Core) -> bool:
        """Whether the model is of this class's kind."""
        return True

    @classmethod
    def _check_wrappable(cls, model: Model) -> None:
        """Refuse a model that is steered already, that shifts positions, or that is of another kind."""
        task_of(model)
        if isinstance(getattr(model, "_orig_mod", model), SteeredBase):
            raise TypeError("This model is already steered. Use its add_adapter, or wrap its get_base_model().")
        if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
            raise ValueError("This PeftModel adds virtual tokens, which shift every position. Use a LoRA base.")
        if not cls._takes(core := unwrap(model)):
            why = "is of another kind" if core.can_generate() else "has no language-model head"
            raise ValueError(
                f"{cls.__name__} wraps what {cls.heads[0].auto_class.__name__} loads, and {type(core).__name__} {why}. "
                "get_steered_model(model, config, vector) chooses the right class."
            )

    def __getattr__(self, name: str) -> Any:
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            if name == "base_model" or name.startswith("__"):
                raise
        return foreign.attribute_of(self.base_model, name)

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
        return foreign.CallableList(self.steering.roster.active)

    @property
    def active_adapter(self) -> str | list[str]:
        """As in PEFT: the name of the active adapter, or a list if there are several."""
        active = list(self.steering.roster.active)
        return active[0] if len(active) == 1 else active

    @property
    def has_active_enabled_adapter(self) -> bool:
        return self.steering.enabled and bool(self.steering.roster.active)

    def add_adapter(self, name: str, config: SteeringConfig, vector: SteeringVector) -> None:
        """Add an adapter with a copy of `config`. As in PEFT, it is not active until `set_adapter`."""
        self.steering.add(name, config, vector, self.base_model)

    def add_weighted_adapter(self, adapters: Sequence[str], weights: Sequence[float], adapter_name: str) -> None:
        """Add an adapter whose shift is the weighted sum of theirs, strengths and scales included."""
        self.add_adapter(adapter_name, *weighted_sum(self.steering.roster, adapters, weights))

    def load_adapter(
        self,
        model_id: str | os.PathLike[str],
        adapter_name: str,
        is_trainable: bool = False,
        **options: Unpack[HubOptions],
    ) -> None:
        """Add a saved adapter or probe. As in PEFT, it is not active until `set_adapter`."""
        self.add_adapter(adapter_name, *read_adapter_or_probe(Source(model_id, **options)))
        if is_trainable:
            self.set_requires_grad(adapter_name)

    def set_adapter(self, names: str | Sequence[str], inference_mode: bool = False) -> None:
        """Make these the active adapters. In a trainable model they are then trained, unless in `inference_mode`."""
        self.steering.activate(_listed(names))

    def delete_adapter(self, name: str | Sequence[str]) -> None:
        """Remove an adapter, or several. As in PEFT, another one becomes active if no active one is left."""
        self.steering.delete(_listed(name))

    def get_adapter_state_dict(self, adapter_name: str | None = None) -> dict[str, Tensor]:
        """The tensors that an adapter saves."""
        return named_tensors(self.steering.roster.pick(adapter_name).vector)

    def disable_adapters(self) -> None:
        """Switch steering off until `enable_adapters`, in every thread."""
        self.steering.switched_on = False

    def enable_adapters(self) -> None:
        self.steering.switched_on = True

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

    def merge_and_unload(self) -> Model:
        """Fold the active adapters into the base model's MLP output biases, and return that plain model.

        It saves and loads without this package. Whatever would not be exact is refused, and changes nothing.
        """
        self.steering_hooks.check_open()
        roster = self.steering.roster
        if not self.steering.enabled:
            raise ValueError("Steering is switched off, and merging would switch it on for good. Enable it first.")
        shift = constant_shift([(roster[name].config, roster[name].vector) for name in roster.active], "Merging")
        fold_into_biases(self.base_model, self.steering.layout, shift.directions)
        return self.unload()

    def set_requires_grad(self, adapter_names: str | Sequence[str], requires_grad: bool = True) -> None:
        """Train these adapters' vectors, or stop. The first call that trains one freezes the base model."""
        adapters = [self.steering.roster[name] for name in _listed(adapter_names)]
        if requires_grad:
            make_trainable(self)
        for adapter in adapters:
            adapter.set_requires_grad(requires_grad)

    def get_nb_trainable_parameters(self) -> tuple[int, int]:
        """As in PEFT: how many numbers require a gradient, and how many there are in the base and the adapters."""
        from peft import PeftModel  # it knows how quantized weights count

        trainable, total = PeftModel.get_nb_trainable_parameters(cast(PeftModel, self))
        return trainable, total + sum(buffer.numel() for buffer in self.steering.buffers())

    def print_trainable_parameters(self) -> None:
        trainable, total = self.get_nb_trainable_parameters()
        print(
            f"trainable params: {trainable:,d} || all params: {total:,d} || trainable%: {100 * trainable / total:.4f}"
        )

    def train(self, mode: bool = True) -> Self:
        if mode and not any(vector.requires_grad for vector in self.steering.parameters()):
            warnings.warn(
                "No steering vector requires a gradient, so training would change the base model alone. To train the "
                "vector, load with is_trainable=True or call set_requires_grad(name).",
                stacklevel=2,
            )
        return super().train(mode)

    def activation_checkpointing_enable(
        self, activation_checkpointing_kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        """As on the base, but blocks that are run again for their gradient are steered again."""
        chosen = self.steering_hooks.checkpoint_options() | dict(activation_checkpointing_kwargs or {})
        unwrap(self.base_model).activation_checkpointing_enable(chosen | {"use_reentrant": False}, **options)

    def gradient_checkpointing_enable(
        self, gradient_checkpointing_kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        """The older name of `activation_checkpointing_enable`."""
        self.activation_checkpointing_enable(gradient_checkpointing_kwargs, **options)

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
            steering_strength: Multiplies each active adapter's strength. One number, or one per row. A mapping
                gives that for each adapter that it names, and those alone are active in this call.
            adapter_names: One adapter per row instead of the active ones, with `"__base__"` for none.
            prompt_length: The column where the continuation starts, for all rows or for each. Each position
                then gets the λ that it had in `generate`. Without it, every position counts as prompt. A
                decoder after an encoder needs none, since all but its first token are the continuation.
        """
        refuse_misspelt(kwargs, "forward")
        if "logits_processor" in kwargs:
            raise TypeError("forward takes no logits_processor. Set a decay in steering_config.")
        task = self.steering.layout.task
        inputs = task.tokens_of(args, kwargs)
        if inputs is None or inputs.ndim < 2:
            raise ValueError("forward needs input_ids of shape [rows, tokens], or inputs_embeds.")
        plan, frame = plan_call(self.steering, len(inputs), inputs.device, steering_strength, adapter_names), None
        if plan is not None:
            prompt_length = 1 if prompt_length is None and task.has_encoder else prompt_length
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
        is_trainable: bool = False,
        **kwargs: Any,
    ) -> Self:
        """`from_pretrained(id)` loads an adapter and its base; `from_pretrained(model, id)` attaches one.

        Args:
            config: Replaces the stored config. Keywords such as `strength=` replace one setting, and
                `base_model_name_or_path=` or `base_revision=` what base is loaded.
            is_trainable: Freeze the base and train the vector, so that `Trainer` trains and saves the adapter.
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
        head, from_auto = kwargs.pop("_head", None), kwargs.pop("_from_auto", False)
        source = Source(name, **take_hub_options(kwargs))
        stored, vector = read_adapter(source)
        if config is not None and from_auto:
            config = config.carried_onto(copy.deepcopy(stored), source.name)
        config = stored if config is None else config.bound_to(stored.base())
        config.take_overrides(kwargs)
        if not isinstance(model, nn.Module):
            model = load_base_model(config.base(), source, head or cls._head_for(config.architecture), **kwargs)
        elif kwargs:
            raise TypeError(f"{list(kwargs)} cannot apply to a model that is already loaded. Leave them out.")
        steered = cls(model, config, vector, adapter_name)
        if is_trainable:
            steered.set_requires_grad(adapter_name)
        return steered

    @classmethod
    def _head_for(cls, architecture: str | None) -> Head:
        """The head to load a base with, given the class that it had when the adapter was saved."""
        return head_of(architecture) or cls.heads[0]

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
        save_artifacts(to_artifacts(self.steering.roster, selected_adapters, self.base_model), folder)

    def push_to_hub(
        self, repo_id: str, *, selected_adapters: Sequence[str] | None = None, **options: Unpack[PushOptions]
    ) -> CommitInfo | None:
        """Upload what `save_pretrained` would write, in one commit.

        The options are `private`, `revision`, `commit_message`, `commit_description`, `create_pr`, `token`,
        and `base_model` for the Hub id of a base that was loaded from a folder.
        """
        return push(to_artifacts(self.steering.roster, selected_adapters, self.base_model), repo_id, **options)


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
