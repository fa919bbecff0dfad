"""Probes to and from the stored form."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field
from torch import Tensor

from hf_icv.hub.card import Card, render_card
from hf_icv.hub.fetch import Source
from hf_icv.hub.format import Artifact, Header
from hf_icv.probes.config import Method
from hf_icv.probes.direct import DirectReadout
from hf_icv.probes.familiarity import TEMPLATES, Familiarity
from hf_icv.probes.readout import Readout
from hf_icv.probes.turns import TemplateTokens
from hf_icv.probes.validation import Validation
from hf_icv.records import Count, Name, Record, optional

Share = Annotated[float, Field(ge=0, le=1)]

_FAMILIARITY = ("centre", "spread", "axes")


class Scalars(Record):
    offset: float
    gap: float
    slope: float
    intercept: float


class StoredReadouts(Header):
    """What every probe's `config.json` has."""

    chat_template_kwargs: dict[str, Any] | None = optional()
    validation_share: float
    seed: int
    layer: Count
    validation: Validation
    readouts: dict[int, Scalars] = Field(default_factory=dict)


class StoredProbe(StoredReadouts):
    """A truth probe's `config.json`."""

    kind: Literal["probe"] = "probe"
    method: Method
    term_weights: tuple[float, float, float, float] | None
    erase: tuple[str, ...]
    templates: Annotated[tuple[tuple[str, str, str], ...], Field(max_length=1024)]
    chat: bool
    familiarity_limit: float | None = optional()
    chosen_on_held_out: bool = optional(False)
    """Whether the examples that validated it also chose its block, so that its figures lean high."""


class StoredConcept(StoredReadouts):
    """A concept probe's `config.json`."""

    kind: Literal["concept"] = "concept"
    name: Name
    lead: Count | None
    """The token that is put before each text."""
    template: TemplateTokens | None = optional()
    threshold: Share
    false_alarms: Share | None = optional()
    """The rate that the threshold was set for."""
    found: Share | None = optional()
    """Of the texts with the concept, those that reached it under a direction that was not fitted on them."""


def to_artifact(
    stored: StoredReadouts, readouts: Mapping[int, Readout], familiarity: Familiarity | None = None
) -> Artifact:
    tensors: dict[str, Tensor] = {}
    scalars = {}
    for layer, readout in readouts.items():
        tensors |= {f"directions.{layer}": readout.direction.clone(), f"scorers.{layer}": readout.scorer.clone()}
        scalars[layer] = Scalars(**{name: getattr(readout, name) for name in Scalars.model_fields})
    if familiarity is not None:
        tensors |= {f"familiarity.{name}": getattr(familiarity, name) for name in _FAMILIARITY}
    return Artifact(stored.model_copy(update={"readouts": scalars}), tensors, _card)


def read_probe(source: Source) -> tuple[StoredProbe, dict[int, Readout], Familiarity | None]:
    stored = StoredProbe.parse(source.config("probe"), f"The config of {source}")
    tensors, familiarity = source.tensors(stored), None
    if stored.familiarity_limit is not None:
        familiarity = _take_familiarity(source, tensors, stored.familiarity_limit, stored.signature.hidden_size)
    if stored.method == "direct":
        return stored, _readouts(source, stored, tensors, DirectReadout, 2 + 2 * len(stored.templates)), familiarity
    return stored, _readouts(source, stored, tensors), familiarity


def read_concept(source: Source) -> tuple[StoredConcept, dict[int, Readout]]:
    stored = StoredConcept.parse(source.config("concept"), f"The config of {source}")
    return stored, _readouts(source, stored, source.tensors(stored))


def _readouts(
    source: Source, stored: StoredReadouts, tensors: Mapping[str, Tensor], kind: type[Readout] = Readout, reads: int = 1
) -> dict[int, Readout]:
    """A scorer takes in `reads` activations at once."""
    layers, signature = stored.readouts.keys(), stored.signature
    in_range = all(0 <= layer < signature.depth for layer in layers)
    if stored.layer not in layers or layers != stored.validation.layers.keys() or not in_range:
        raise ValueError(f"The config of {source} is not valid: its layer, readouts and validation disagree.")
    sizes = {"directions": signature.hidden_size, "scorers": signature.hidden_size * reads}
    expected = {f"{name}.{layer}": (size,) for layer in layers for name, size in sizes.items()}
    if {name: tensor.shape for name, tensor in tensors.items()} != expected:
        raise _mismatch(source)
    return {
        layer: kind(tensors[f"directions.{layer}"], tensors[f"scorers.{layer}"], **dict(scalars))
        for layer, scalars in stored.readouts.items()
    }


def _take_familiarity(source: Source, tensors: dict[str, Tensor], limit: float, width: int) -> Familiarity:
    centre, spread, axes = (tensors.pop(f"familiarity.{name}", Tensor()) for name in _FAMILIARITY)
    shapes = [(2 * templates * width,) for templates in range(1, TEMPLATES + 1)]
    if centre.shape not in shapes or not centre.shape == spread.shape == axes.shape[1:] or (spread <= 0).any():
        raise _mismatch(source)
    return Familiarity(centre, spread, axes, limit)


def _mismatch(source: Source) -> ValueError:
    return ValueError(f"The tensors of {source} do not have the layers and width of its config. Save it again.")


def _card(header: Header, location: str) -> Card:
    assert isinstance(header, StoredReadouts)
    figures = header.validation.layers[header.layer]
    examples = "texts" if header.kind == "concept" else "statements"
    against = f"held-out {examples}" if header.validation.against == "labels" else "the model's own answers"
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
    return render_card(f"{header.kind}.md", header, metadata, location=location)
