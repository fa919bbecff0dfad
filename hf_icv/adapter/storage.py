"""Steering adapters to and from the stored form."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from huggingface_hub import CommitInfo
from torch import Tensor

from hf_icv.adapter.adapters import Names, Snapshot, listed
from hf_icv.adapter.config import SteeringConfig, StoredSteering
from hf_icv.adapter.reloading import config_to_save
from hf_icv.backbone.core import Model
from hf_icv.backbone.heads import CAUSAL, GENERATING, head_of
from hf_icv.interventions.base import Intervention
from hf_icv.interventions.shifts import Add
from hf_icv.probes.base import load_probe
from hf_icv.probes.concept.detector import Gate
from hf_icv.quality import warn_of_quality
from hf_icv.registry import PROBES
from hf_icv.runtime.decay import decay_from_dict
from hf_icv.store.card import Card, read_readme, render_card
from hf_icv.store.fetch import Source
from hf_icv.store.findings import FINDINGS, Finding
from hf_icv.store.format import CARD_NAME, Artifact, Header
from hf_icv.store.push import PushOptions, push
from hf_icv.store.save import check_destination, save


def to_artifacts(snapshot: Snapshot, names: Names | None, model: Model) -> dict[str, Artifact]:
    """The adapters named, or all, each under its subfolder. The one for the folder itself has an empty name."""
    names = list(snapshot.adapters) if names is None else listed(names)
    if not names:
        raise ValueError("There is no adapter to save. Add one with add_adapter.")
    artifacts = {}
    for name in names:
        adapter, intervention = snapshot[name], snapshot[name].intervention
        adapter.config.check_scale()
        adapter.config.belong_to(intervention)
        artifacts["" if name == snapshot.main else name] = to_artifact(
            config_to_save(adapter, model), intervention, adapter.steered_layers()
        )
    return artifacts


def save_artifacts(artifacts: Mapping[str, Artifact], folder: str | os.PathLike[str], weights: str) -> None:
    """`weights` names the file of tensors. Every place is checked before any is written."""
    for place in artifacts:
        check_destination(Path(folder, place), "steering")
    for place, artifact in artifacts.items():
        save(replace(artifact, header=artifact.header.having(weights=weights)), Path(folder, place))


def to_artifact(config: SteeringConfig, intervention: Intervention, layers: list[int] | None = None) -> Artifact:
    """`layers` are the config's, resolved against the model."""
    header = config.to_stored().having(layers=layers or config.layers)
    files: dict[str, bytes] = {}
    for name in FINDINGS:
        finding: Finding | None = getattr(header, name)
        if finding is not None and finding.adapter != config.digest(intervention, header.signature.depth):
            header = header.having(**{name: None})  # the adapter has changed since
        elif finding is not None:
            files |= finding.pictures()
    gate = {} if config.gate is None else config.gate.tensors
    tensors = intervention.state_dict() | {f"gate.{name}": tensor for name, tensor in gate.items()}
    return Artifact(header, tensors, partial(_card, pictures=list(files)), files)


def read_stored(source: Source) -> StoredSteering:
    """The checked config alone, with no weights fetched."""
    return StoredSteering.parse(source.config("steering"), f"The config of {source}")


def read_adapter_or_probe(source: Source) -> tuple[SteeringConfig, Intervention]:
    """A probe steers by adding its direction at its block, so that strength 1 moves false onto true."""
    if not is_probe(source):
        return read_adapter(source)
    probe = load_probe(source)
    if not probe.validation.beats_chance:
        warn_of_quality("This probe did not beat chance when it was fitted, so its direction may be noise.")
    config = SteeringConfig(scale=1.0, rule="add", blocks=probe.stored.blocks).bound_to(probe.stored)
    return config, Add.of(probe.as_steering_vector())


def is_probe(source: Source) -> bool:
    """Whether it holds a probe of any kind, and not a steering adapter."""
    return source.config("steering", *PROBES)["kind"] in PROBES


def read_adapter(source: Source) -> tuple[SteeringConfig, Intervention]:
    return source.whole(lambda: _read_adapter(source))


def _read_adapter(source: Source) -> tuple[SteeringConfig, Intervention]:
    stored = read_stored(source)
    config = SteeringConfig.from_stored(stored)
    tensors = source.tensors(stored)
    if stored.gate is not None:
        gate = {name: tensors.pop(f"gate.{name}", Tensor()) for name in stored.gate.tensor_names}
        shapes = {tensor.shape for tensor in gate.values()}
        if shapes != {(stored.signature.hidden_size,)} or stored.gate.layer >= stored.signature.depth:
            raise ValueError(f"The gate of {source} is missing, or does not fit its base. Save the adapter again.")
        config.gate = Gate(stored.gate, gate)
    try:
        intervention = config.settings.rule_class.from_state_dict(tensors, stored.signature.hidden_size)
    except ValueError as error:
        raise ValueError(f"The weights of {source} do not fit its config. {error}") from None
    config.belong_to(intervention)
    return config, intervention


def push_folder(folder: Path, repo_id: str, **options: Unpack[PushOptions]) -> CommitInfo | None:
    """Upload a saved adapter or probe and the user's words in its README, without loading a model.

    It is read and written anew, so that no local path and no stray file goes along.
    """
    source = Source(folder)
    artifact = load_probe(source).to_artifact() if is_probe(source) else to_artifact(*read_adapter(source))
    return push({"": artifact}, repo_id, read_readme(folder / CARD_NAME), **options)


def _card(header: Header, location: str, pictures: list[str]) -> Card:
    assert isinstance(header, StoredSteering)
    head = head_of(header.architecture) or CAUSAL
    metadata: dict[str, Any] = {"pipeline_tag": head.pipeline_tag} if head.pipeline_tag else {}
    metadata["tags"] = ["hf_icv", "steering", "in-context-vectors"]
    if header.evaluation is not None and (metrics := header.evaluation.headline()):
        result = {"task": {"type": "text-generation"}, "dataset": {"type": "custom", "name": "The author's prompts"}}
        entries = [{"type": name, "value": round(value, 4)} for name, value in metrics.items()]
        metadata["model-index"] = [{"name": "hf_icv steering adapter", "results": [result | {"metrics": entries}]}]
    return render_card(
        "steering.md",
        header,
        metadata,
        location=location,
        pictures=pictures,
        auto_class=head.auto_class.__name__,
        task=head.pipeline_tag,
        generates=head in GENERATING,
        layers=_ranges(header.layers) if header.layers else "all that the vector has",
        decay=header.decay and decay_from_dict(header.decay),
    )


def _ranges(layers: Sequence[int]) -> str:
    """[3, 4, 5, 9] as "3 to 5, 9"."""
    runs = itertools.groupby(enumerate(layers), key=lambda entry: entry[1] - entry[0])
    spans = [[layer for _, layer in run] for _, run in runs]
    return ", ".join(str(span[0]) if len(span) == 1 else f"{span[0]} to {span[-1]}" for span in spans)
