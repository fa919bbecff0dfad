"""`BaseProbe`: what every kind of probe has in common, in use and on disk."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Generic, Self, TypeVar, Unpack

from huggingface_hub import CommitInfo
from pydantic import Field
from torch import Tensor

from hf_icv.backbone.core import Model
from hf_icv.backbone.identity import check_same_model, describe
from hf_icv.backbone.layout import Layout, resolve_layers
from hf_icv.interventions.vector import Origin, SteeringVector, vector_from
from hf_icv.passes.runner import Runner
from hf_icv.probes.readout import Readout
from hf_icv.probes.validation import Validation
from hf_icv.records import Count, Record, optional
from hf_icv.registry import PROBES
from hf_icv.store.card import Card, render_card
from hf_icv.store.fetch import HubOptions, Source
from hf_icv.store.findings import Measurement
from hf_icv.store.format import Artifact, Header
from hf_icv.store.push import PushOptions, push
from hf_icv.store.save import save
from hf_icv.tokens.tokenizing import Tokenizer


class _Scalars(Record):
    offset: float
    gap: float
    slope: float
    intercept: float


class StoredProbe(Header):
    """What every probe's `config.json` has. Each kind sets `kind`, and adds fields of its own."""

    chat_template_kwargs: dict[str, Any] | None = optional()
    validation_share: float
    seed: int
    layer: Count
    validation: Validation
    readouts: dict[int, _Scalars] = Field(default_factory=dict)

    @classmethod
    def of_model(cls, runner: Runner, blocks: str | None, **fields: Any) -> Self:
        """For a probe that was just fitted on the runner's model."""
        return cls(**dict(describe(runner.model, runner.layout, blocks)), weights="probe.safetensors", **fields)


Stored = TypeVar("Stored", bound=StoredProbe)


class BaseProbe(ABC, Generic[Stored]):
    """A readout for each block that was fitted, one of which was chosen.

    A kind of probe sets `record`, defines `score`, and has its `kind` in `hf_icv.registry.PROBES`. It then saves,
    loads, uploads, and steers as an adapter.
    """

    record: type[Stored]
    """The class of its `config.json`."""
    noun: ClassVar[str] = "probe"
    """What messages and its card call it."""
    card_template: ClassVar[str] = "probe_base.md"
    examples_noun: ClassVar[str] = "texts"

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
        """The probe's figures on held-out examples. Print it for a table of every block."""
        return self.stored.validation

    @abstractmethod
    def score(
        self,
        model: Model,
        tokenizer: Tokenizer,
        texts: Any,
        /,
        *,
        layer: int | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """A probability for each text, at the chosen block or at any other fitted `layer`."""

    def as_steering_vector(self, *, layer: int | None = None) -> SteeringVector:
        """An uncalibrated vector that points towards label 1, and is as long as the gap between the class means."""
        layer = self.fitted_layer(layer)
        readout = self._readouts[layer]
        return vector_from({layer: readout.direction * readout.gap}, Origin(bases=(self.stored,)))

    def save_pretrained(self, folder: str | os.PathLike[str], *, base_revision: str | None = None) -> None:
        """Save the probe. `base_revision` records the base model's commit, in case the cache could not tell it."""
        artifact, pinned = self.to_artifact(), {"base_revision": base_revision or self.stored.base_revision}
        save(replace(artifact, header=artifact.header.having(**pinned)), folder)

    def push_to_hub(self, repo_id: str, **options: Unpack[PushOptions]) -> CommitInfo | None:
        """Upload the probe, with the same push options as a steered model's `push_to_hub`."""
        return push({"": self.to_artifact()}, repo_id, **options)

    @classmethod
    def from_pretrained(
        cls, probe_id: str | os.PathLike[str], *, allow_other_model: bool = False, **options: Unpack[HubOptions]
    ) -> Self:
        """Load a probe from a folder or the Hub. `allow_other_model` becomes an attribute, which you can also set."""
        source = Source(probe_id, **options)
        probe = source.whole(lambda: cls.read(source))
        probe.allow_other_model = allow_other_model
        return probe

    @classmethod
    def read(cls, source: Source) -> Self:
        """From the stored form."""
        stored = cls.record.parse(source.config(cls.record.model_fields["kind"].default), f"The config of {source}")
        layers = stored.readouts.keys()
        in_range = all(0 <= layer < stored.signature.depth for layer in layers)
        if stored.layer not in layers or layers != stored.validation.layers.keys() or not in_range:
            raise ValueError(f"The config of {source} is not valid: its layer, readouts and validation disagree.")
        tensors, missing = source.tensors(stored), Tensor()
        readouts = {
            layer: Readout(
                tensors.pop(f"directions.{layer}", missing), tensors.pop(f"scorers.{layer}", missing), **dict(scalars)
            )
            for layer, scalars in stored.readouts.items()
        }
        probe, width = cls(stored, readouts), stored.signature.hidden_size
        shapes = {(readout.direction.shape, readout.scorer.shape) for readout in readouts.values()}
        if shapes != {((width,), (probe._scorer_size(width),))} or not probe._take_tensors(tensors):
            raise ValueError(f"The tensors of {source} do not have the layers and width of its config. Save it again.")
        return probe

    def to_artifact(self) -> Artifact:
        """The stored form."""
        tensors, scalars = self._own_tensors(), {}
        for layer, readout in self._readouts.items():
            tensors |= {f"directions.{layer}": readout.direction.clone(), f"scorers.{layer}": readout.scorer.clone()}
            scalars[layer] = _Scalars(**{name: getattr(readout, name) for name in _Scalars.model_fields})
        measurements = [value for _, value in self.stored if isinstance(value, Measurement)]
        files = {name: picture for each in measurements for name, picture in each.pictures().items()}
        header = self.stored.having(readouts=scalars)
        return Artifact(header, tensors, partial(self._card, pictures=list(files)), files)

    def _scorer_size(self, width: int) -> int:
        """How many numbers a readout's scorer takes in, where an activation has `width`."""
        return width

    def _own_tensors(self) -> dict[str, Tensor]:
        """What this kind saves beside its readouts."""
        return {}

    def _take_tensors(self, tensors: Mapping[str, Tensor]) -> bool:
        """The reverse of `_own_tensors`. It returns whether they are the right ones."""
        return not tensors

    def _card(self, header: Header, location: str, pictures: list[str]) -> Card:
        figures, labelled = self.validation.layers[self.layer], self.validation.against == "labels"
        against = f"held-out {self.examples_noun}" if labelled else "the model's own answers"
        result = {
            "task": {"type": "text-classification"},
            "dataset": {"type": "custom", "name": against},
            "metrics": [
                {"type": "roc_auc", "name": "AUROC", "value": round(figures.auroc, 4)},
                {"type": "accuracy", "name": "Accuracy", "value": round(figures.accuracy, 4)},
            ],
        }
        metadata: dict[str, Any] = {
            "pipeline_tag": "text-classification",
            "tags": ["hf_icv", "probe", "interpretability"],
            "model-index": [{"name": "hf_icv probe", "results": [result]}],
        }
        return render_card(self.card_template, header, metadata, location=location, probe=type(self), pictures=pictures)

    def fitted_layer(self, layer: int | None) -> int:
        """By default, the chosen block."""
        layer = self.layer if layer is None else resolve_layers([layer], self.stored.signature.depth)[0]
        if layer not in self._readouts:
            raise ValueError(f"The probe was not fitted at layer {layer}. Choose from {list(self._readouts)}.")
        return layer

    def runner(self, model: Model, batch_size: int | None = None) -> Runner:
        """It refuses a model that the probe was not fitted on."""
        runner = Runner(model, batch_size=batch_size, blocks=self.stored.blocks)
        check_same_model(self.stored, describe(model, runner.layout), "probe", allow_other=self.allow_other_model)
        return runner


def load_probe(source: Source) -> BaseProbe[Any]:
    """A saved probe of any kind."""
    return source.whole(lambda: PROBES.find(source.config(*PROBES)["kind"], "kind").read(source))


def check_one_stack(layout: Layout) -> None:
    if layout.task.has_encoder:
        raise ValueError("A probe reads one stack of blocks, and this model is an encoder-decoder. Use another model.")
