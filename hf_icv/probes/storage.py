"""Probes to and from the stored form."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import torch
from pydantic import Field

from hf_icv.hub.card import Card, render_card
from hf_icv.hub.fetch import Source
from hf_icv.hub.format import Artifact, Header
from hf_icv.probes.config import Method
from hf_icv.probes.readout import Figures, Readout
from hf_icv.records import Count, Record, optional

SIGNIFICANCE = 0.05

_SCALARS = ("offset", "gap", "slope", "intercept")


class Validation(Record):
    """A probe's figures on the examples that were held out from its fit."""

    against: Literal["labels", "model"]
    """`"model"` if there were no labels, and the figures are agreement with the model's own answers."""
    fitted_examples: Count
    examples: Count
    p_value: float
    """Of the best layer's AUROC against chance, allowing for its being the best of many."""
    zero_shot: Figures | None
    """The model's own answers on the same examples, asked in the way that did best."""
    layers: Annotated[dict[int, Figures], Field(min_length=1, max_length=4096)]

    @property
    def beats_chance(self) -> bool:
        return self.p_value <= SIGNIFICANCE

    def __str__(self) -> str:
        rows = {f"block {layer}": figures for layer, figures in self.layers.items()}
        rows |= {"zero-shot": self.zero_shot} if self.zero_shot else {}
        against = "labels" if self.against == "labels" else "the model's own answers"
        lines = [f"Against {against}, on {self.examples} held-out examples (p = {self.p_value:.3f})"]
        lines.append(f"{'':10} AUROC  95% interval  accuracy  calibration error")
        for name, row in rows.items():
            low, high = row.auroc_interval
            lines.append(
                f"{name:10} {row.auroc:.3f}  {low:.2f} to {high:.2f}  {row.accuracy:8.3f}  {row.calibration_error:.3f}"
            )
        return "\n".join(lines)


class Scalars(Record):
    offset: float
    gap: float
    slope: float
    intercept: float


class StoredProbe(Header):
    """A probe's `config.json`."""

    kind: Literal["probe"] = "probe"
    method: Method
    term_weights: tuple[float, float, float, float] | None
    erase: tuple[str, ...]
    templates: Annotated[tuple[tuple[str, str, str], ...], Field(max_length=1024)]
    chat: bool
    chat_template_kwargs: dict[str, Any] | None = optional()
    validation_share: float
    seed: int
    layer: Count
    validation: Validation
    readouts: dict[int, Scalars] = Field(default_factory=dict)


def to_artifact(stored: StoredProbe, readouts: Mapping[int, Readout]) -> Artifact:
    tensors: dict[str, torch.Tensor] = {}
    scalars = {}
    for layer, readout in readouts.items():
        tensors |= {
            f"directions.{layer}": readout.direction.clone(),
            f"scorers.{layer}": readout.scorer.clone(),
        }
        scalars[layer] = Scalars(**{name: getattr(readout, name) for name in _SCALARS})
    return Artifact(stored.model_copy(update={"readouts": scalars}), tensors, _card)


def read_probe(source: Source) -> tuple[StoredProbe, dict[int, Readout]]:
    return source.whole(lambda: _read_probe(source))


def _read_probe(source: Source) -> tuple[StoredProbe, dict[int, Readout]]:
    stored = StoredProbe.parse(source.config("probe"), f"The config of {source}")
    layers, signature = stored.readouts.keys(), stored.signature
    in_range = all(0 <= layer < signature.depth for layer in layers)
    if stored.layer not in layers or layers != stored.validation.layers.keys() or not in_range:
        raise ValueError(f"The config of {source} is not valid: its layer, readouts and validation disagree.")
    tensors = source.tensors(stored)
    shape = torch.Size([signature.hidden_size])
    expected = {f"{name}.{layer}": shape for layer in layers for name in ("directions", "scorers")}
    if {name: tensor.shape for name, tensor in tensors.items()} != expected:
        raise ValueError(f"The tensors of {source} do not have the layers and width of its config. Save it again.")
    return stored, {
        layer: Readout(tensors[f"directions.{layer}"], tensors[f"scorers.{layer}"], **dict(scalars))
        for layer, scalars in stored.readouts.items()
    }


def _card(header: Header, location: str) -> Card:
    assert isinstance(header, StoredProbe)
    figures = header.validation.layers[header.layer]
    against = "held-out statements" if header.validation.against == "labels" else "the model's own answers"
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
    return render_card("probe.md", header, metadata, location=location)
