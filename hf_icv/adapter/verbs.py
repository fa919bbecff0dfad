"""`AdapterVerbs`: PEFT's and transformers' verbs for adding, choosing and training adapters."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Self, TypeAlias, Unpack, cast

from torch import Tensor, nn

from hf_icv.adapter import foreign
from hf_icv.adapter.adapters import AdapterSet
from hf_icv.adapter.config import SteeringConfig
from hf_icv.adapter.shifts import weighted_sum
from hf_icv.adapter.storage import named_tensors, read_adapter_or_probe
from hf_icv.adapter.training import make_trainable
from hf_icv.hub.fetch import HubOptions, Source
from hf_icv.models.core import Model
from hf_icv.models.identity import check_same_model, describe
from hf_icv.probes.concept import ConceptProbe
from hf_icv.probes.contrasts import check_one_stack
from hf_icv.quality import warn_of_quality
from hf_icv.steering.vector import SteeringVector

Names: TypeAlias = str | Sequence[str] | None


class AdapterVerbs(nn.Module):
    """The part of a steered model that needs only its adapters and its base."""

    base_model: Model
    steering: AdapterSet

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
        *,
        allow_other_model: bool = False,
        **options: Unpack[HubOptions],
    ) -> None:
        """Add a saved adapter or probe. As in PEFT, it is not active until `set_adapter`."""
        config, vector = read_adapter_or_probe(Source(model_id, **options))
        config.allow_other_model = allow_other_model
        self.add_adapter(adapter_name, config, vector)
        if is_trainable:
            self.set_requires_grad(adapter_name)

    def set_adapter(self, names: Names = None, *, adapter_name: Names = None, inference_mode: bool = False) -> None:
        """Make these the active adapters. In a trainable model they are then trained, unless in `inference_mode`."""
        self.steering.activate(listed(names, adapter_name))

    def delete_adapter(self, name: Names = None, *, adapter_name: Names = None) -> None:
        """Remove an adapter, or several. As in PEFT, another one becomes active if no active one is left."""
        self.steering.delete(listed(name, adapter_name))

    def set_gate(
        self, probe: ConceptProbe | None, threshold: float | None = None, *, adapter_name: str | None = None
    ) -> None:
        """Let the adapter act only on rows whose prompt the probe scores at or above `threshold`, by default its own.

        Each call decides once for each row, from a pass of the base model over the prompt. The gate is saved with the
        adapter. `None` removes it.
        """
        adapter = self.steering.roster.pick(adapter_name)
        if probe is None:
            adapter.config.gate = None
            return
        if not isinstance(probe, ConceptProbe):
            raise TypeError(f"A gate needs a ConceptProbe, from fit_concept_probe, not a {type(probe).__name__}.")
        gate = probe.as_gate(threshold)
        check_one_stack(adapter.layout)
        check_same_model(
            probe.stored, describe(self.base_model, adapter.layout), "probe", allow_other=probe.allow_other_model
        )
        if not probe.validation.beats_chance:
            warn_of_quality("This probe did not beat chance when it was fitted, so it may open at random.")
        adapter.config.gate = gate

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

    def set_requires_grad(self, adapter_names: str | Sequence[str], requires_grad: bool = True) -> None:
        """Train these adapters' vectors, or stop. The first call that trains one freezes the base model."""
        adapters = [self.steering.roster[name] for name in listed(adapter_names)]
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
        roster = self.steering.roster
        trains_adapter = any(roster[name].directions.requires_grad for name in roster.active)
        if mode and not trains_adapter and any(weight.requires_grad for weight in self.base_model.parameters()):
            raise ValueError(
                "No active adapter requires a gradient, so training would change the base model, which an adapter does "
                "not save. Load the adapter with is_trainable=True, or call set_requires_grad(name), and make it "
                "active. To train the base, train get_base_model()."
            )
        return super().train(mode)


def listed(*spellings: Names) -> list[str]:
    """The adapters that one of a method's parameters names. Some have PEFT's keyword beside their own."""
    given = [names for names in spellings if names is not None]
    if len(given) != 1:
        raise TypeError("Name an adapter, or a list of them, once.")
    (names,) = given
    return [names] if isinstance(names, str) else list(names)
