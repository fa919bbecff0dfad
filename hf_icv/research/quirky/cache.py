"""Activations and answers on disk, under a key of everything that they depend on."""

import hashlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from hf_icv.backbone.batches import Batch
from hf_icv.backbone.core import Model, unwrap
from hf_icv.backbone.hooks import Reader, hooked
from hf_icv.passes.capture import by_layer, check_finite
from hf_icv.passes.likelihood import Predictions, log_likelihoods, predict
from hf_icv.passes.runner import Runner
from hf_icv.probes.truth.statements import Texts
from hf_icv.progress import progress
from hf_icv.tokens.encoding import Encoded

_CHUNK = 32  # examples


@dataclass(frozen=True)
class Entry:
    folder: Path

    def layer(self, layer: int) -> Tensor:
        """[examples, templates, 2, hidden]"""
        return self._read(str(layer))

    def own_log_odds(self) -> Tensor:
        """[examples]: the model's own answers."""
        return self._read("answers")

    def _read(self, name: str) -> Tensor:
        return load_file(self.folder / f"{name}.safetensors")["values"]


class Cache:
    """The key is of the model's weights and the texts' tokens, so names and paths cannot make it stale."""

    def __init__(self, runner: Runner, folder: Path) -> None:
        self.runner, self.folder = runner, folder
        self._model = _digest(runner.model)

    def entry(self, contrasts: Texts) -> Entry:
        """The activations of these texts, which are computed unless they are on disk."""
        folder = self.folder / hashlib.sha256(repr((self._model, contrasts)).encode()).hexdigest()[:32]
        if not folder.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                staging = Path(scratch, "entry")  # renamed when whole, so that an interruption leaves no part
                staging.mkdir()
                self._fill(staging, contrasts)
                staging.rename(folder)
        return Entry(folder)

    def _fill(self, folder: Path, contrasts: Texts) -> None:
        layout, log_odds = self.runner.layout, []

        def chunks() -> Iterator[Tensor]:
            for first in progress(range(0, len(contrasts), _CHUNK), desc="Reading activations"):
                activations, likelihoods = self._read([text for texts in contrasts[first:][:_CHUNK] for text in texts])
                log_odds.append(likelihoods.view(-1, len(contrasts[0]) // 2, 2).diff().mean(dim=(1, 2)))
                yield activations.unflatten(0, (-1, len(contrasts[0])))

        with by_layer(chunks(), (len(contrasts), len(contrasts[0]), layout.depth, layout.width)) as stored:
            for layer, x in enumerate(stored):
                save_file({"values": x.unflatten(1, (-1, 2)).clone()}, folder / f"{layer}.safetensors")
        save_file({"values": torch.cat(log_odds)}, folder / "answers.safetensors")

    def _read(self, texts: list[Encoded]) -> tuple[Tensor, Tensor]:
        """Each text's [layers, hidden] at its last token, and its log-likelihood, from the same pass."""
        runner, layout = self.runner, self.runner.layout
        activations = torch.empty(len(texts), layout.depth, layout.width)

        def predict_and_keep(batch: Batch) -> Predictions:
            def keep(layer: int, hidden: Tensor) -> None:
                last = hidden.flatten(0, 1)[[slots[-1] for slots in batch.slots]]
                activations[batch.members, layer] = last.float().cpu()

            blocks = dict(enumerate(layout.blocks(runner.model)))
            return predict(runner, batch, texts, during=hooked(Reader(keep), blocks))

        likelihoods = log_likelihoods(runner, texts, predict_and_keep)
        check_finite(activations, range(layout.depth), runner.dtype)
        return activations, likelihoods


def _digest(model: Model) -> str:
    settings = {name: value for name, value in unwrap(model).config.to_dict().items() if not name.startswith("_")}
    digest = hashlib.sha256(repr(settings).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
