"""`Probe`: score statements, steer along the direction, and share it."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Self, Unpack

import torch
from huggingface_hub import CommitInfo
from torch import Tensor

from hf_icv.hub.fetch import HubOptions, Source
from hf_icv.hub.push import PushOptions, push
from hf_icv.hub.save import save
from hf_icv.models.capture import capture
from hf_icv.models.chat import text_tokenizer
from hf_icv.models.core import Model, Tokenizer
from hf_icv.models.identity import check_same_model, describe
from hf_icv.models.layout import resolve_layers
from hf_icv.models.runner import Runner
from hf_icv.probes.config import ProbeConfig
from hf_icv.probes.contrasts import Statement, check_statements, encode_contrasts
from hf_icv.probes.readout import Readout
from hf_icv.probes.storage import StoredProbe, Validation, read_probe, to_artifact
from hf_icv.probes.templates import Template
from hf_icv.probes.vincs import Weights
from hf_icv.steering.vector import SteeringVector


class Probe:
    """A fitted probe, from `fit_probe` or `Probe.from_pretrained`. Scoring needs only the model besides."""

    def __init__(self, stored: StoredProbe, readouts: Mapping[int, Readout]) -> None:
        self._stored = stored
        self._readouts = dict(readouts)
        self._templates = [Template(*parts) for parts in stored.templates]

    def __repr__(self) -> str:
        area = self.validation.layers[self.layer].auroc
        return f"Probe(method={self._stored.method!r}, layer={self.layer}, validation_auroc={area:.3f})"

    @property
    def layer(self) -> int:
        """The chosen block: the earliest informative one."""
        return self._stored.layer

    @property
    def validation(self) -> Validation:
        """The held-out figures. `validation.layers[block]` has one layer's, and printing shows them all."""
        return self._stored.validation

    @property
    def config(self) -> ProbeConfig:
        """The settings of the fit, with the defaults filled in."""
        stored = self._stored
        weights = Weights(*stored.term_weights or ())._asdict() if stored.method == "vincs" else {}
        return ProbeConfig(
            stored.method,
            **weights,
            erase=stored.erase,
            templates=self._templates or "default",
            layers=list(self._readouts),
            chat=stored.chat,
            validation=stored.validation_share,
            seed=stored.seed,
            chat_template_kwargs=stored.chat_template_kwargs,
        )

    def score(
        self,
        model: Model,
        tokenizer: Tokenizer,
        statements: Iterable[Statement],
        *,
        layer: int | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """P(true) for each statement, at the chosen block or at any other fitted `layer`."""
        return self._read(model, tokenizer, statements, layer, batch_size, Readout.log_odds).sigmoid().float()

    def projections(
        self,
        model: Model,
        tokenizer: Tokenizer,
        statements: Iterable[Statement],
        *,
        layer: int | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """The raw projections after erasure, [examples, templates, 2], with choice 1 the positive one."""
        return self._read(model, tokenizer, statements, layer, batch_size, Readout.project).float()

    def as_steering_vector(self, *, layer: int | None = None) -> SteeringVector:
        """The direction towards true, as long as the gap between the class means. It is not calibrated."""
        layer = self._fitted(layer)
        return SteeringVector({layer: self._readouts[layer].direction * self._readouts[layer].gap})

    def save_pretrained(self, folder: str | os.PathLike[str], *, base_revision: str | None = None) -> None:
        """`base_revision` pins the base model's commit, where the cache could not tell it."""
        pinned = {"base_revision": base_revision or self._stored.base_revision}
        save(to_artifact(self._stored.model_copy(update=pinned), self._readouts), folder)

    def push_to_hub(self, repo_id: str, **options: Unpack[PushOptions]) -> CommitInfo | None:
        """Upload the probe. The options are those of `SteeredModelForCausalLM.push_to_hub`."""
        return push({"": to_artifact(self._stored, self._readouts)}, repo_id, **options)

    @classmethod
    def from_pretrained(cls, probe_id: str | os.PathLike[str], **options: Unpack[HubOptions]) -> Self:
        """Load from a folder or a Hub repo, with `revision`, `subfolder`, `token` and the cache options."""
        return cls(*read_probe(Source(probe_id, **options)))

    def _fitted(self, layer: int | None) -> int:
        layer = self.layer if layer is None else resolve_layers([layer], self._stored.signature.depth)[0]
        if layer not in self._readouts:
            raise ValueError(f"The probe was not fitted at layer {layer}. Choose from {list(self._readouts)}.")
        return layer

    def _read(
        self,
        model: Model,
        tokenizer: Tokenizer,
        statements: Iterable[Statement],
        layer: int | None,
        batch_size: int | None,
        reduce: Callable[[Readout, Tensor], Tensor],
    ) -> Tensor:
        layer = self._fitted(layer)
        examples = check_statements(statements)
        if examples and not self._templates and isinstance(examples[0], str):
            raise ValueError("This probe was fitted on clusters, so it scores lists of (negative, positive) texts.")
        runner = Runner(model, batch_size=batch_size, blocks=self._stored.blocks)
        check_same_model(self._stored, describe(model, runner.layout), "probe")
        tokenizer = text_tokenizer(tokenizer, self._stored.chat_template_kwargs)
        contrasts = encode_contrasts(tokenizer, examples, self._templates, self._stored.chat, runner.layout)
        readout, width = self._readouts[layer], runner.layout.width
        chunks = capture(runner, contrasts, [layer], "last")
        results = [reduce(readout, chunk.view(len(chunk), -1, 2, width)) for chunk in chunks]
        return torch.cat(results or [reduce(readout, torch.zeros(0, len(self._templates), 2, width))])
