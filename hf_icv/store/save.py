"""Write an artifact to a folder, so that it is whole at every instant."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from hf_icv.backbone.workers import is_helper
from hf_icv.store.card import read_readme, write_card
from hf_icv.store.format import CARD_NAME, CONFIG_NAME, Artifact, check_replaceable, read_config

_THIS_FOLDER = '"."'


def save(artifact: Artifact, folder: str | os.PathLike[str]) -> None:
    """A new folder appears whole. In an existing one, only the artifact's own files change."""
    if is_helper():
        return
    folder = Path(folder)
    check_destination(folder, artifact.header.kind)
    if folder.exists() or not _create(artifact, folder):
        with _taking_turns(folder):
            check_destination(folder, artifact.header.kind)
            _write(artifact, folder)


def check_destination(folder: Path, kind: str) -> None:
    """Refuse a folder where saving would overwrite something else, or be hidden by it."""
    if file := next((path for path in (folder, *folder.parents) if path.is_file()), None):
        raise FileExistsError(f"{file} is a file. Give a folder to save in.")
    if (folder / "adapter_config.json").exists():
        raise FileExistsError(f"{folder} holds a PEFT adapter, which would load instead. Choose another folder.")
    if (folder / CONFIG_NAME).exists():
        check_replaceable(read_config(folder / CONFIG_NAME), kind, str(folder))


def check_writable(path: Path) -> None:
    """Try to make the folder, in a scratch copy, since permissions do not tell of a full or read-only disk."""
    existing = next(place for place in (path.absolute(), *path.absolute().parents) if os.path.lexists(place))
    try:
        with tempfile.TemporaryDirectory(dir=existing, prefix=".hf-icv-") as scratch:
            missing = [part for part in path.absolute().relative_to(existing).parts if part != ".."]
            Path(scratch, *missing).mkdir(parents=True, exist_ok=True)
            Path(scratch, *missing, "trial").write_bytes(b"trial")
    except OSError as error:
        raise OSError(f"Cannot write to {path}: {error.strerror}. Choose another place.") from None


def check_new_file(path: Path) -> None:
    if path.exists():
        raise FileExistsError(f"{path} exists already. Name a new file.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} to write {path.name} in. Create it first.")
    check_writable(path)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """A place to write a draft, which becomes `path` only once it is whole."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".hf-icv-") as scratch:
        yield (draft := Path(scratch, path.name))
        check_new_file(path)
        draft.rename(path)


def _create(artifact: Artifact, folder: Path) -> bool:
    """`False` if another writer made the folder first."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    staging = folder.with_name(f".hf-icv-{secrets.token_hex(4)}")
    try:
        staging.mkdir()
        _write(artifact, staging)
        staging.rename(folder)
    except OSError:
        if not folder.is_dir():
            raise
        return False
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return True


@contextmanager
def _taking_turns(folder: Path) -> Iterator[None]:
    """Among writers, in any thread or process. Readers take no lock, since a folder may be read-only."""
    path = folder / ".hf-icv.lock"
    with FileLock(path):
        try:
            yield
        finally:
            with suppress(PermissionError):  # on Windows, where the lock removes its own file
                path.unlink()  # while it is held, so that those who wait on it notice and start again


def _write(artifact: Artifact, folder: Path) -> None:
    """Two files cannot be replaced at once, but the config names the weights, so it alone decides.

    The new weights go in under a passing name, the config switches to them, and then both move to the
    usual name in the same way.
    """
    header, weights = artifact.header, artifact.weights()
    readme = write_card(artifact.card(header, _THIS_FOLDER), read_readme(folder / CARD_NAME))
    passing = header.having(weights=f"{header.kind}-saving-{secrets.token_hex(4)}.safetensors")
    earlier = _weights_in_use(folder)
    try:
        for stage in (passing, header):
            _replace(folder / stage.weights, weights)
            _replace(folder / CONFIG_NAME, stage.to_json())
        for name, content in artifact.files.items():
            _replace(folder / name, content)
        _replace(folder / CARD_NAME, readme.encode("utf-8", "surrogateescape"))
    finally:
        in_use = _weights_in_use(folder)
        for path in folder.glob("*.safetensors"):
            if path.name != in_use and (path.name == earlier or path.match(f"{header.kind}-saving-????????.*")):
                path.unlink()


def _weights_in_use(folder: Path) -> str | None:
    config = folder / CONFIG_NAME
    return read_config(config).get("weights") if config.exists() else None


def _replace(path: Path, content: bytes) -> None:
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
