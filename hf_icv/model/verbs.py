"""`AdapterVerbs`: PEFT's and transformers' verbs for adding, choosing and training adapters."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Self, Unpack, cast

from torch import Tensor, nn

from hf_icv.adapter.adapters import AdapterSet, Names, listed
from hf_icv.adapter.config import SteeringConfig
from hf_icv.adapter.merge import weighted_sum
from hf_icv.adapter.storage import read_adapter_or_probe
from hf_icv.backbone.core import Model
from hf_icv.backbone.identity import check_same_model, describe
from hf_icv.interventions.base import Intervention
from hf_icv.interventions.vector import SteeringVector
from hf_icv.model.foreign import CallableList
from hf_icv.model.training import make_trainable
from hf_icv.probes.base import check_one_stack
from hf_icv.probes.concept.probe import ConceptProbe
from hf_icv.quality import warn_of_quality
from hf_icv.store.fetch import HubOptions, Source


class AdapterVerbs(nn.Module):
    """The part of a steered model that needs only its adapters and its base."""

    base_model: Model
    steering: AdapterSet

    @property
    def steering_config(self) -> Mapping[str, SteeringConfig]:
        """Each adapter's config, by name. If you edit one, the change takes effect on the next call."""
        return MappingProxyType({name: adapter.config for name, adapter in self.steering.snapshot.adapters.items()})

    @property
    def steering_vector(self) -> Mapping[str, SteeringVector]:
        """A copy of each adapter's vector, by name. An adapter with other tensors than a vector is left out."""
        adapters = self.steering.snapshot.adapters.items()
        return MappingProxyType({name: vector for name, adapter in adapters if (vector := adapter.vector)})

    @property
    def active_adapters(self) -> list[str]:
        """The names of the active adapters."""
        return CallableList(self.steering.snapshot.active)

    @property
    def active_adapter(self) -> str | list[str]:
        """As in PEFT: the name of the active adapter, or a list if there are several."""
        active = list(self.steering.snapshot.active)
        return active[0] if len(active) == 1 else active

    @property
    def has_active_enabled_adapter(self) -> bool:
        """Whether a call would be steered."""
        return self.steering.enabled and bool(self.steering.snapshot.active)

    def add_adapter(self, name: str, config: SteeringConfig, vector: SteeringVector | Intervention) -> None:
        """Add an adapter with a copy of `config`. As in PEFT, it is not active until `set_adapter`."""
        self.steering.add(name, config, vector, self.base_model)

    def add_weighted_adapter(self, adapters: Sequence[str], weights: Sequence[float], adapter_name: str) -> None:
        """Add an adapter that is the weighted sum of others, with their strengths and scales included.

        They must have the same rule, `tokens`, decay and gate, and the rule must be `"add"` or `"norm"`.
        """
        if isinstance(adapters, str) or not adapters or len(adapters) != len(weights):
            raise ValueError(f"Give a list of adapters and one weight for each, not {adapters!r} and {weights!r}.")
        self.add_adapter(adapter_name, *weighted_sum(self.steering.snapshot.contents(adapters), adapters, weights))

    def load_adapter(
        self,
        model_id: str | os.PathLike[str],
        adapter_name: str,
        is_trainable: bool = False,
        *,
        allow_other_model: bool = False,
        **options: Unpack[HubOptions],
    ) -> None:
        """Add a saved adapter or probe. As in PEFT, it is not active until you call `set_adapter`.

        If a trainable model already has an adapter of that name, the saved vector replaces its vector in place.
        """
        config, intervention = read_adapter_or_probe(Source(model_id, **options))
        config.allow_other_model = allow_other_model
        self.add_adapter(adapter_name, config, intervention)
        if is_trainable:
            self.set_requires_grad(adapter_name)

    def set_adapter(self, adapter_name: Names, *, inference_mode: bool = False) -> None:
        """Make one adapter, or a list of them, the active ones.

        In a trainable model, the active adapters are also the ones that are trained, unless you pass `inference_mode`.
        """
        self.steering.activate(listed(adapter_name))

    def delete_adapter(self, adapter_name: Names) -> None:
        """Remove an adapter, or a list of them. As in PEFT, another one becomes active if no active one is left."""
        self.steering.delete(listed(adapter_name))

    def set_gate(
        self,
        probe: ConceptProbe | None,
        threshold: float | None = None,
        *,
        live: bool = False,
        adapter_name: str | None = None,
    ) -> None:
        """Make the adapter act only on prompts in which the probe finds its concept. `None` removes the gate.

        The gate is saved with the adapter.

        Args:
            threshold: The score that a prompt must reach. By default, it is the probe's own threshold.
            live: Read the reply too, and start to act at the token after the one at which the probe fires. Otherwise
                each call decides once for each row, and steers all of it or none.
        """
        adapter = self.steering.snapshot.pick(adapter_name)
        if probe is None:
            adapter.config.gate = None
            return
        if not isinstance(probe, ConceptProbe):
            raise TypeError(f"A gate needs a ConceptProbe, from fit_concept_probe, not a {type(probe).__name__}.")
        gate = probe.as_gate(threshold, live=live)
        check_one_stack(adapter.layout)
        check_same_model(
            probe.stored, describe(self.base_model, adapter.layout), "probe", allow_other=probe.allow_other_model
        )
        if not probe.validation.beats_chance:
            warn_of_quality("This probe did not beat chance when it was fitted, so it may open at random.")
        adapter.config.gate = gate

    def get_adapter_state_dict(self, adapter_name: str | None = None) -> dict[str, Tensor]:
        """The tensors that an adapter saves."""
        return self.steering.snapshot.pick(adapter_name).intervention.state_dict()

    def disable_adapters(self) -> None:
        """Switch steering off until `enable_adapters`, in every thread."""
        self.steering.switched_on = False

    def enable_adapters(self) -> None:
        """Switch steering back on after `disable_adapters`."""
        self.steering.switched_on = True

    @contextmanager
    def disable_adapter(self) -> Iterator[None]:
        """Switch steering off within a `with` block, in every thread. For one call, use strength 0."""
        with self.steering.disabled():
            yield

    def set_requires_grad(self, adapter_names: Names, requires_grad: bool = True) -> None:
        """Start or stop training these adapters' vectors. Starting for the first time freezes the base model."""
        adapters = [self.steering.snapshot[name] for name in listed(adapter_names)]
        if requires_grad:
            make_trainable(self)
        for adapter in adapters:
            adapter.set_requires_grad(requires_grad)

    def get_nb_trainable_parameters(self) -> tuple[int, int]:
        """As in PEFT, the number of trainable parameters, and the total in the base model and the adapters."""
        from peft import PeftModel  # it knows how quantized weights count

        trainable, total = PeftModel.get_nb_trainable_parameters(cast(PeftModel, self))
        return trainable, total + sum(buffer.numel() for buffer in self.steering.buffers())

    def print_trainable_parameters(self) -> None:
        """Print the counts of `get_nb_trainable_parameters`."""
        trainable, total = self.get_nb_trainable_parameters()
        print(
            f"trainable params: {trainable:,d} || all params: {total:,d} || trainable%: {100 * trainable / total:.4f}"
        )

    def train(self, mode: bool = True) -> Self:
        """As in torch, but it raises an error if training would change the base model instead of an adapter."""
        snapshot = self.steering.snapshot
        trains_adapter = any(tensor.requires_grad for name in snapshot.active for tensor in snapshot[name].parameters())
        if mode and not trains_adapter and any(weight.requires_grad for weight in self.base_model.parameters()):
            raise ValueError(
                "No active adapter requires a gradient, so training would change the base model, which an adapter does "
                "not save. Load the adapter with is_trainable=True, or call set_requires_grad(name), and make it "
                "active. To train the base, train get_base_model()."
            )
        return super().train(mode)
