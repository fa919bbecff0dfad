"""`Collection`: the adapters that visitors have made, in a folder for each visitor."""

import hashlib
import shutil
import tempfile
import threading
from itertools import count
from pathlib import Path
from typing import NamedTuple

from hf_icv.adapter.adapters import is_adapter_name
from hf_icv.model.generator import SteeredGenerator
from hf_icv.serve.errors import Refusal

MOST_EACH = 8
_LONGEST_NAME = 40


class Made(NamedTuple):
    owner: str
    name: str

    @property
    def key(self) -> str:
        """Its name in the API. It cannot be guessed, so that only its maker can use it."""
        return f"yours-{hashlib.sha256(f'{self.owner}/{self.name}'.encode()).hexdigest()[:24]}"


class Collection:
    def __init__(self, steered: SteeredGenerator, folder: Path, downloads: Path, kept: int = 32) -> None:
        """The `kept` adapters that were last used stay in the model. The others are loaded again when needed."""
        self._steered, self._folder, self._downloads, self._kept = steered, folder, downloads, kept
        self._loaded: list[Made] = []
        self._loading = threading.Lock()

    def of(self, owner: str) -> list[Made]:
        """The oldest first."""
        configs = sorted((self._folder / owner).glob("*/config.json"), key=lambda path: path.stat().st_mtime_ns)
        return [Made(owner, config.parent.name) for config in configs][:MOST_EACH]

    def new(self, owner: str, wanted: str) -> Made:
        """The place for an adapter that is yet to be made. With no name wanted, it gets a free one."""
        taken = {made.name.casefold() for made in self.of(owner)}
        if len(taken) >= MOST_EACH:
            raise Refusal(f"You have {MOST_EACH} adapters, which is the limit. Download one, and delete it here.")
        usual = (f"my-adapter-{number}" for number in count(1))
        name = "-".join(wanted.split()) or next(name for name in usual if name not in taken)
        if not is_adapter_name(name) or len(name) > _LONGEST_NAME:
            raise Refusal(f"A name has up to {_LONGEST_NAME} letters, digits, spaces and hyphens. Choose another.")
        if name.casefold() in taken:
            raise Refusal(f"You already have an adapter called “{name}”. Choose another name, or delete that one.")
        return Made(owner, name)

    def save(self, made: Made, adapter: SteeredGenerator) -> None:
        """It appears whole or not at all."""
        (home := self._folder / made.owner).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home, prefix=".") as draft:
            adapter.save_pretrained(Path(draft, made.name))
            Path(draft, made.name).rename(home / made.name)

    def load(self, made: Made) -> str:
        """Have it in the model, and give its name there."""
        with self._loading:
            if made in self._loaded:
                self._loaded.remove(made)
            else:
                try:
                    self._steered.load_adapter(self._folder.joinpath(*made), made.key)
                except (ValueError, OSError) as error:
                    cause = "It was deleted, or made for another model. Set its slider to 0."
                    raise Refusal(f"Your adapter “{made.name}” cannot be loaded. {cause}") from error
            self._loaded.append(made)
            if len(self._loaded) > self._kept:
                self._steered.delete_adapter(self._loaded.pop(0).key)
        return made.key

    def archive(self, made: Made) -> str:
        place = self._downloads / made.key / made.name
        return shutil.make_archive(str(place), "zip", self._folder / made.owner, made.name)

    def delete(self, made: Made) -> None:
        with self._loading:
            if made in self._loaded:
                self._loaded.remove(made)
                self._steered.delete_adapter(made.key)
            shutil.rmtree(self._folder.joinpath(*made))
            shutil.rmtree(self._downloads / made.key, ignore_errors=True)
