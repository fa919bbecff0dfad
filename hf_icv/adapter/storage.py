"""Steering adapters to and from the stored form."""

import itertools
import re
import warnings
from collections.abc import Sequence
from typing import Any

from hf_icv.adapter.config import SteeringConfig, StoredSteering
from hf_icv.hub.card import Card, render_card
from hf_icv.hub.fetch import Source
from hf_icv.hub.format import Artifact, Header
from hf_icv.probes.probe import Probe
from hf_icv.probes.storage import read_probe
from hf_icv.steering.decay import decay_from_dict
from hf_icv.steering.vector import SteeringVector


def to_artifact(config: SteeringConfig, vector: SteeringVector, layers: list[int] | None = None) -> Artifact:
    """`layers` are the config's, resolved against the model."""
    header = config.to_stored().model_copy(update={"layers": layers or config.layers})
    if header.signature.has_lora and header.lora_name_or_path is None:
        warnings.warn(
            "The base model has a LoRA adapter, and peft does not remember where it came from. Set the config's "
            "lora_name_or_path to load it with this adapter, or load with from_pretrained(model, id).",
            stacklevel=4,
        )
    return Artifact(header, {f"directions.{layer}": row for layer, row in vector.directions.items()}, _card)


def read_stored(source: Source) -> StoredSteering:
    return StoredSteering.parse(source.config("steering"), f"The config of {source}")


def read_adapter_or_probe(source: Source) -> tuple[SteeringConfig, SteeringVector]:
    """A probe steers along its direction at its block, under the default config."""
    if source.config("steering", "probe")["kind"] == "steering":
        return read_adapter(source)
    stored, readouts = read_probe(source)
    config = SteeringConfig(blocks=stored.blocks).bound_to(stored)
    return config, Probe(stored, readouts).as_steering_vector()


def read_adapter(source: Source) -> tuple[SteeringConfig, SteeringVector]:
    stored = read_stored(source)
    config = SteeringConfig.from_stored(stored)
    directions = {}
    for name, tensor in source.tensors(stored).items():
        match = re.fullmatch(r"directions\.(0|[1-9][0-9]{0,5})", name)
        if match is None or tensor.shape != (stored.signature.hidden_size,):
            raise ValueError(
                f"{source} holds the tensor {name!r} of shape {list(tensor.shape)}, where only 'directions.N' "
                f"of width {stored.signature.hidden_size} belong. Save the adapter again."
            )
        directions[int(match[1])] = tensor
    return config, SteeringVector(directions)


def _card(header: Header, location: str) -> Card:
    assert isinstance(header, StoredSteering)
    metadata: dict[str, Any] = {
        "pipeline_tag": "text-generation",
        "tags": ["hf_icv", "steering", "in-context-vectors"],
    }
    return render_card(
        "steering.md",
        header,
        metadata,
        location=location,
        layers=_ranges(header.layers) if header.layers else "all that the vector has",
        decay=header.decay and decay_from_dict(header.decay),
    )


def _ranges(layers: Sequence[int]) -> str:
    """[3, 4, 5, 9] as "3 to 5, 9"."""
    runs = itertools.groupby(enumerate(layers), key=lambda entry: entry[1] - entry[0])
    spans = [[layer for _, layer in run] for _, run in runs]
    return ", ".join(str(span[0]) if len(span) == 1 else f"{span[0]} to {span[-1]}" for span in spans)
