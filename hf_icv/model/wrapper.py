"""`SteeredBase`: what every kind of steered model does. It wraps, runs `forward`, saves and loads."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self, Unpack

import torch
from huggingface_hub import CommitInfo
from torch import Tensor, nn

from hf_icv.adapter.ablation import ablate
from hf_icv.adapter.adapters import AdapterSet, Names, checked_config, listed
from hf_icv.adapter.config import WEIGHTS_NAME, SteeringConfig
from hf_icv.adapter.merge import constant_shift, fold_into_biases, note_merged
from hf_icv.adapter.storage import read_adapter, save_artifacts, to_artifacts
from hf_icv.backbone.core import Core, Model, unwrap
from hf_icv.backbone.heads import Head, head_of
from hf_icv.backbone.hooks import paused
from hf_icv.backbone.layout import find_layout
from hf_icv.backbone.tasks import task_of
from hf_icv.interventions.base import Intervention
from hf_icv.interventions.vector import SteeringVector
from hf_icv.model.calls import Strength, check_prompt_length, edits_of_call, frame_of_forward, plan_of, refuse_misspelt
from hf_icv.model.foreign import attribute_of
from hf_icv.model.gating import prompts_of_forward
from hf_icv.model.generation import check_output
from hf_icv.model.latches import gate_of_forward
from hf_icv.model.verbs import AdapterVerbs
from hf_icv.passes.runner import Runner
from hf_icv.probes.concept.detector import Gate
from hf_icv.probes.concept.turns import Reading
from hf_icv.runtime.hooks import SteeringHooks
from hf_icv.runtime.plan import Latch
from hf_icv.runtime.settings import SETTING_NAMES
from hf_icv.store.fetch import Source, take_hub_options
from hf_icv.store.findings import Finding
from hf_icv.store.loading import load_base_model
from hf_icv.store.push import PushOptions, push

_BASE_SETTINGS = ("config", "generation_config")
_MISPLACED = ("steering_strength", *SETTING_NAMES)
# What transformers' loaders pass along about the adapter's own repo.
_LOADER_KEYWORDS = ("_from_auto", "_from_pipeline", "adapter_kwargs", "code_revision", "proxies")


class SteeredBase(AdapterVerbs):
    """A base model, its adapters and the hooks that apply them. Other attributes are the base model's."""

    config_class = SteeringConfig
    heads: ClassVar[tuple[Head, ...]]
    """Their Auto classes load an adapter as this class. The first is the usual one."""

    _weights_name = WEIGHTS_NAME

    def __init__(
        self, model: Model, config: SteeringConfig, vector: SteeringVector | Intervention, adapter_name: str = "default"
    ) -> None:
        self._wrap(model, checked_config(config).blocks)
        self.add_adapter(adapter_name, config, vector)
        self.set_adapter(adapter_name)
        self.steering_hooks = SteeringHooks(model, self.steering.layout)  # last, so that a refusal leaves no hooks

    @classmethod
    def without_adapters(cls, model: Model, blocks: str | None = None) -> Self:
        """Wrap a model for adapters that are added later. `blocks` is as in `SteeringConfig`."""
        steered = cls.__new__(cls)
        steered._wrap(model, blocks)
        steered.steering_hooks = SteeringHooks(model, steered.steering.layout)
        return steered

    def _wrap(self, model: Model, blocks: str | None) -> None:
        nn.Module.__init__(self)
        self._check_wrappable(model)
        self.training = model.training
        self.base_model = model
        self.steering = AdapterSet(find_layout(model, blocks), blocks)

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
        return attribute_of(self.base_model, name)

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

    def get_base_model(self) -> Model:
        """The model that was wrapped. Calling it directly gives unsteered output."""
        return self.base_model

    def unload(self) -> Model:
        """Remove every hook and return the base model. Running calls finish steered, and new calls raise an error."""
        self.steering_hooks.close()
        return self.base_model

    def merge_and_unload(
        self, *, adapter_names: Names | None = None, safe_merge: bool = True, progressbar: bool = False
    ) -> Model:
        """Put the active adapters into the base model's weights in place, and return that plain model.

        The result saves and loads without hf_icv. Constant vectors go exactly into the MLPs' output biases. A direction
        that is removed at every block is taken out of all the weights that write to the residual stream. For any other
        adapter, this raises and changes nothing.

        Args:
            adapter_names: The adapters to merge, instead of the active ones.
            safe_merge, progressbar: PEFT's keywords, which have no effect. Merging is always checked, and is quick.
        """
        self.steering_hooks.check_open()
        snapshot = self.steering.snapshot
        if not self.steering.enabled:
            raise ValueError("Steering is switched off, and merging would switch it on for good. Enable it first.")
        merged = snapshot.contents(snapshot.active if adapter_names is None else listed(adapter_names))
        if {config.rule for config, _ in merged} == {"remove"}:
            ablate(self.base_model, self.steering.layout, merged)
        else:
            fold_into_biases(self.base_model, self.steering.layout, constant_shift(merged, "Merging").directions)
        note_merged(self.base_model, [intervention for _, intervention in merged])
        return self.unload()

    def activation_checkpointing_enable(
        self, activation_checkpointing_kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        """As on the base model, except that recomputed blocks are steered too. It is never reentrant."""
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
        """Run the base model's `forward` with steering.

        Args:
            steering_strength, adapter_names: As in `generate`, with one value for each row where you give several.
            prompt_length: The column at which the continuation starts, for all rows or for each. Each position is then
                steered as it would be in `generate`. Without it, every position counts as prompt. An encoder-decoder
                does not need it, because its continuation always starts at the second token.
        """
        refuse_misspelt(kwargs, "forward")
        if "logits_processor" in kwargs:
            raise TypeError("forward takes no logits_processor. Set a decay in steering_config.")
        task = self.steering.layout.task
        inputs = task.tokens_of(args, kwargs)
        if inputs is None or inputs.ndim < 2:
            raise ValueError("forward needs input_ids of shape [rows, tokens], or inputs_embeds.")
        lengths = check_prompt_length(1 if prompt_length is None and task.has_encoder else prompt_length, inputs)

        def opens(gate: Gate, _: bool) -> Tensor | Latch:
            prompts = prompts_of_forward(unwrap(self.base_model), args, kwargs, lengths, with_replies=gate.stored.live)
            return gate_of_forward(gate, prompts, self._read_spans)

        plan = plan_of(
            edits_of_call(self.steering, len(inputs), inputs.device, steering_strength, adapter_names, opens)
        )
        frame = None if plan is None else frame_of_forward(plan, inputs, lengths, args, kwargs)
        with self.steering_hooks.following(plan, frame):
            output = self.base_model(*args, **kwargs)
        if plan is not None and not (self.base_model.training or torch.compiler.is_compiling()):
            check_output(output, self.base_model)  # in training, a gradient scaler expects overflows
        return output

    def _read_spans(self, gate: Gate, texts: Sequence[Reading]) -> list[Tensor]:
        with paused():
            return gate.detector.spans(Runner(self.base_model, blocks=self.steering.layout.path), texts)

    def attach_evaluation(self, report: Finding, *, samples: bool = False, adapter_name: str | None = None) -> None:
        """Put a report from `evaluate`, `evaluate_choices` or `explain` on the adapter's model card.

        With `samples`, a few of `evaluate`'s outputs go there too. The card holds one report of each kind, which is
        saved and pushed with the adapter for as long as its vector and settings stay the same.
        """
        adapter = self.steering.snapshot.pick(adapter_name)
        if report.adapter != adapter.digest():
            raise ValueError("The report is of another adapter, or of other settings. Evaluate this one again.")
        setattr(adapter.config, report.field, report.for_card(samples=samples))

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
        """Load a saved adapter from a folder or the Hub.

        `from_pretrained(id)` loads its base model too. `from_pretrained(model, id)` attaches it to your model.

        Args:
            config: Replaces the stored config, except for its gate.
            is_trainable: Freeze the base model and train the vector, so that `Trainer` trains and saves the adapter.
            **kwargs: The Hub options, `allow_other_model`, or a setting to replace, such as `strength`. To load another
                base model or LoRA, give `base_model_name_or_path`, `base_revision`, `lora_name_or_path` or
                `lora_revision`. Other keywords, such as `device_map`, go to the base model's loader. `dtype` defaults
                to the one that the adapter was fitted in.
        """
        attach = isinstance(model, nn.Module)
        name = model_id if attach else model
        if attach == (model_id is None) or not isinstance(name, str | os.PathLike):
            raise TypeError("Call from_pretrained(id) to load the base model too, or from_pretrained(model, id).")
        for keyword in _LOADER_KEYWORDS:
            kwargs.pop(keyword, None)
        head = kwargs.pop("_head", None)  # which an Auto class gives
        source = Source(name, **take_hub_options(kwargs))
        stored, intervention = read_adapter(source)
        if config is not None and head is not None and config.was_read_from(source.name):
            config = config.carried_onto(stored)
        else:
            config = stored if config is None else config.bound_to(stored.base())
            config.gate = stored.gate
        config.take_overrides(kwargs)
        if not isinstance(model, nn.Module):
            model = load_base_model(config.base(), source, head or cls._head_for(config.architecture), **kwargs)
        elif kwargs:
            raise TypeError(f"{list(kwargs)} cannot apply to a model that is already loaded. Leave them out.")
        steered = cls(model, config, intervention, adapter_name)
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
        is_main_process: bool = True,
        state_dict: None = None,
    ) -> None:
        """Save the adapters, without the base model's weights.

        A single adapter goes in `folder` itself. If the model has several, `"default"` goes there, or else the first.
        Each of the others goes in a subfolder with its name, whichever ones you select.

        Args:
            safe_serialization, is_main_process, state_dict: For `Trainer`. Only the main process saves. Passing
                `safe_serialization=False` or a `state_dict` raises an error.
        """
        if not safe_serialization:
            raise ValueError("hf_icv writes safetensors alone, and no pickle. Leave safe_serialization out.")
        if state_dict is not None:
            raise NotImplementedError("A state_dict cannot be saved, so neither FSDP nor DeepSpeed is supported.")
        if is_main_process:
            save_artifacts(
                to_artifacts(self.steering.snapshot, selected_adapters, self.base_model), folder, self._weights_name
            )

    def push_to_hub(
        self, repo_id: str, *, selected_adapters: Sequence[str] | None = None, **options: Unpack[PushOptions]
    ) -> CommitInfo | None:
        """Upload the files that `save_pretrained` would write, in one commit.

        Args:
            **options: The push options, such as `private`. If you loaded the base model from a folder, give its Hub id
                as `base_model`.
        """
        return push(to_artifacts(self.steering.snapshot, selected_adapters, self.base_model), repo_id, **options)
