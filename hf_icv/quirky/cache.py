"""Activations and answers on disk, under a key of everything that they depend on."""

import hashlib
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from hf_icv.models.capture import capture
from hf_icv.models.runner import Runner
from hf_icv.models.store import by_layer
from hf_icv.probes.contrasts import Contrasts, answer_log_odds


@dataclass(frozen=True)
class Entry:
    folder: Path

    def layer(self, layer: int) -> Tensor:
        """[examples, templates, 2, hidden]"""
        return self._read(str(layer))

    def own_log_odds(self) -> Tensor:
        return self._read("answers")

    def _read(self, name: str) -> Tensor:
        return load_file(self.folder / f"{name}.safetensors")["values"]


class Cache:
    """The key is of the model's weights and the texts' tokens, so names and paths cannot make it stale."""

    def __init__(self, runner: Runner, folder: Path) -> None:
        self.runner, self.folder = runner, folder
        self._model = _digest(runner.model)

    def entry(self, contrasts: Contrasts) -> Entry:
        folder = self.folder / hashlib.sha256(repr((self._model, contrasts)).encode()).hexdigest()[:32]
        if not folder.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                staging = Path(scratch, "entry")  # renamed when whole, so that an interruption leaves no part
                staging.mkdir()
                self._fill(staging, contrasts)
                staging.rename(folder)
        return Entry(folder)

    def _fill(self, folder: Path, contrasts: Contrasts) -> None:
        layout = self.runner.layout
        chunks = capture(self.runner, contrasts, range(layout.depth), "last")
        with by_layer(chunks, (len(contrasts), len(contrasts[0]), layout.depth, layout.width)) as stored:
            for layer, x in enumerate(stored):
                save_file({"values": x.unflatten(1, (-1, 2)).clone()}, folder / f"{layer}.safetensors")
        save_file({"values": answer_log_odds(self.runner, contrasts)}, folder / "answers.safetensors")


def _digest(model: Any) -> str:
    settings = {name: value for name, value in model.config.to_dict().items() if not name.startswith("_")}
    digest = hashlib.sha256(repr(settings).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
