"""`BaseProbe`: what truth probes and concept probes have in common."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Generic, Self, TypeVar, Unpack

from huggingface_hub import CommitInfo

from hf_icv.hub.fetch import HubOptions, Source
from hf_icv.hub.format import Artifact
from hf_icv.hub.push import PushOptions, push
from hf_icv.hub.save import save
from hf_icv.models.core import Model
from hf_icv.models.identity import check_same_model, describe
from hf_icv.models.layout import resolve_layers
from hf_icv.models.runner import Runner
from hf_icv.probes.readout import Readout
from hf_icv.probes.storage import StoredReadouts
from hf_icv.probes.validation import Validation
from hf_icv.steering.vector import Origin, SteeringVector, vector_from

Stored = TypeVar("Stored", bound=StoredReadouts)


class BaseProbe(ABC, Generic[Stored]):
    """A readout for each block that was fitted, one of which was chosen."""

    def __init__(self, stored: Stored, readouts: Mapping[int, Readout]) -> None:
        self.stored = stored
        self.allow_other_model = False
        self._readouts = dict(readouts)

    @property
    def layer(self) -> int:
        """The chosen block."""
        return self.stored.layer

    @property
    def validation(self) -> Validation:
        """The held-out figures. `validation.layers[block]` has one layer's, and printing shows them all."""
        return self.stored.validation

    def as_steering_vector(self, *, layer: int | None = None) -> SteeringVector:
        """The direction towards label 1, as long as the gap between the class means. It is not calibrated."""
        layer = self._fitted(layer)
        readout = self._readouts[layer]
        return vector_from({layer: readout.direction * readout.gap}, Origin(bases=(self.stored,)))

    def save_pretrained(self, folder: str | os.PathLike[str], *, base_revision: str | None = None) -> None:
        """`base_revision` pins the base model's commit, where the cache could not tell it."""
        artifact, pinned = self.to_artifact(), {"base_revision": base_revision or self.stored.base_revision}
        save(replace(artifact, header=artifact.header.model_copy(update=pinned)), folder)

    def push_to_hub(self, repo_id: str, **options: Unpack[PushOptions]) -> CommitInfo | None:
        """Upload the probe. The options are those of `SteeredModelForCausalLM.push_to_hub`."""
        return push({"": self.to_artifact()}, repo_id, **options)

    @classmethod
    def from_pretrained(
        cls, probe_id: str | os.PathLike[str], *, allow_other_model: bool = False, **options: Unpack[HubOptions]
    ) -> Self:
        """Load from a folder or a Hub repo, with `revision`, `subfolder`, `token` and the cache options."""
        source = Source(probe_id, **options)
        probe = source.whole(lambda: cls.read(source))
        probe.allow_other_model = allow_other_model
        return probe

    @classmethod
    @abstractmethod
    def read(cls, source: Source) -> Self:
        """From the stored form."""

    @abstractmethod
    def to_artifact(self) -> Artifact:
        """The stored form."""

    def _fitted(self, layer: int | None) -> int:
        layer = self.layer if layer is None else resolve_layers([layer], self.stored.signature.depth)[0]
        if layer not in self._readouts:
            raise ValueError(f"The probe was not fitted at layer {layer}. Choose from {list(self._readouts)}.")
        return layer

    def _runner(self, model: Model, batch_size: int | None) -> Runner:
        runner = Runner(model, batch_size=batch_size, blocks=self.stored.blocks)
        check_same_model(self.stored, describe(model, runner.layout), "probe", allow_other=self.allow_other_model)
        return runner
