"""Steered `forward` and `generate`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_icv.adapter import arguments
from hf_icv.adapter.arguments import Strength
from hf_icv.adapter.wrapper import AdapterHost
from hf_icv.models.layout import input_device, unwrap
from hf_icv.steering.decay import LambdaDecay
from hf_icv.steering.plan import Plan
from hf_icv.steering.positions import check_reports_positions, inputs_of, positions_of

_GENERATE_ORDER = ("inputs", "generation_config", "logits_processor", "stopping_criteria")


class SteeredRunner(AdapterHost):
    """Turns the active adapters and a call's options into a plan, and runs the base model under it."""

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
        inputs = inputs_of(args, kwargs)
        if inputs is None or inputs.ndim < 2:
            raise ValueError("forward needs input_ids of shape [rows, tokens], or inputs_embeds.")
        plan = self._plan(len(inputs), inputs.device, steering_strength, adapter_names)
        if plan is not None:
            self._refuse_checkpointing()
            plan.locate(len(inputs), _offsets(plan, prompt_length, inputs, args, kwargs))
        with self._live_runtime().following(plan):
            return self.base_model(*args, **kwargs)

    def generate(
        self,
        *args: Any,
        steering_strength: Strength = 1.0,
        adapter_names: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> Any:
        """The base model's `generate`, steered. The options hold for this call alone.

        Args:
            steering_strength: Multiplies each active adapter's strength. One number, or one per prompt.
            adapter_names: One adapter per prompt instead of the active ones, with `"__base__"` for none.
            logits_processor: A `LambdaDecay` in it replaces each config's decay.
        """
        if len(args) > len(_GENERATE_ORDER):
            raise TypeError(f"generate takes only {_GENERATE_ORDER} by position. Name the other arguments.")
        kwargs = dict(**dict(zip(_GENERATE_ORDER, args, strict=False)), **kwargs)
        runtime, model = self._live_runtime(), self.base_model
        decay = arguments.take_decay(kwargs)
        prompts, width = arguments.prompt_shape(kwargs)
        plan = self._plan(prompts, input_device(model), steering_strength, adapter_names, decay)
        if plan is not None:
            plan.prompt_width = width
            arguments.refuse_unsteerable(kwargs, model, plan.positional)
            if plan.positional:
                use_cache = arguments.generation_setting("use_cache", kwargs, model) is not False
                check_reports_positions(model, use_cache or "inputs_embeds" in kwargs)
            if kwargs.get("logits_processor"):
                kwargs["logits_processor"] = runtime.unsteered(kwargs["logits_processor"], plan)
        with runtime.following(plan):
            return model.generate(**kwargs)

    def _plan(
        self,
        prompts: int,
        device: torch.device,
        strength: Strength,
        adapter_names: Sequence[str] | None,
        decay: LambdaDecay | None = None,
    ) -> Plan | None:
        """`None` when there is nothing to steer with."""
        multiplier = arguments.per_prompt_strength(strength, prompts, device)
        if adapter_names is None:
            multipliers = dict.fromkeys(self._active, multiplier)
        else:
            rows = arguments.rows_by_adapter(adapter_names, self._slots, prompts, device)
            multipliers = {name: mask * multiplier for name, mask in rows.items()}
        if self._disablers or not multipliers:
            return None
        names = sorted(multipliers)  # so that the order of activation changes no bit
        return Plan(self._shared_rule(names), [self._slots[name].shift(multipliers[name], decay) for name in names])

    def _refuse_checkpointing(self) -> None:
        model = self.base_model
        if model.training and torch.is_grad_enabled() and unwrap(model).is_activation_checkpointing:
            raise ValueError(
                "Gradient checkpointing repeats the forward pass after this call has ended, unsteered, which "
                "would give wrong gradients. Call gradient_checkpointing_disable()."
            )


def _offsets(plan: Plan, prompt_length: Any, inputs: Tensor, args: Any, kwargs: Any) -> Tensor | None:
    if prompt_length is None:
        if any(shift.tokens == "generated" for shift in plan.shifts):
            raise ValueError("tokens='generated' has to know where the prompt ends. Pass prompt_length= to forward.")
        return torch.zeros(1, 1, dtype=torch.long, device=inputs.device)
    lengths = torch.as_tensor(prompt_length, device=inputs.device)
    valid = not lengths.is_floating_point() and lengths.shape in ((), (len(inputs),))
    if not valid or (not torch.compiler.is_compiling() and (lengths < 1).any()):
        raise ValueError(f"prompt_length must be a positive integer, or one per row, not {prompt_length!r}.")
    return positions_of(inputs, args, kwargs) - (lengths.reshape(-1, 1) - 1)
