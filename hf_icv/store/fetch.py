"""Open an artifact in a folder or a Hub repo, trusting nothing in it."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypedDict, TypeVar, Unpack

import httpx2
from huggingface_hub import HfApi, errors, get_hf_file_metadata, hf_hub_url, is_offline_mode
from torch import Tensor

from hf_icv.backbone.identity import is_hub_id
from hf_icv.store.format import (
    CONFIG_NAME,
    MAX_TEXT_BYTES,
    MAX_WEIGHTS_BYTES,
    Header,
    check_size,
    current_config,
    read_config,
    read_tensors,
)

Result = TypeVar("Result")


class HubOptions(TypedDict, total=False):
    revision: str | None
    subfolder: str | None
    token: str | bool | None
    cache_dir: str | os.PathLike[str] | None
    local_files_only: bool
    force_download: bool


def take_hub_options(kwargs: dict[str, Any]) -> HubOptions:
    """Remove from `kwargs` what says where to fetch from."""
    options: Any = {name: kwargs.pop(name) for name in HubOptions.__annotations__ if name in kwargs}
    return options  # type: ignore[no-any-return]


class Source:
    """A folder, or one commit of a Hub repo, so that all its files belong together."""

    def __init__(self, name: str | os.PathLike[str], *, remote: bool = False, **options: Unpack[HubOptions]) -> None:
        if unknown := options.keys() - HubOptions.__annotations__.keys():
            raise TypeError(f"Unknown option {min(unknown)!r}. The options are {list(HubOptions.__annotations__)}.")
        self.name = os.fspath(name)
        self.options = options
        self.is_local = not remote and Path(self.name).is_dir()
        self.commit: str | None = None
        self._subfolder = options.get("subfolder") or None
        if self.is_local:
            return
        if not remote and not is_hub_id(self.name):
            raise FileNotFoundError(f"{self.name!r} is neither a folder nor a Hub repo id such as 'me/name'.")
        self._offline = bool(options.get("local_files_only")) or is_offline_mode()
        cache_dir = options.get("cache_dir")
        self._cache_dir = None if cache_dir is None else Path(cache_dir)
        self._api = HfApi(token=options.get("token"), library_name="hf_icv")
        with explained(self.name):
            self.commit = self._resolve(options.get("revision"))

    def __str__(self) -> str:
        return "/".join(filter(None, (self.name, self._subfolder)))

    def config(self, *kinds: str) -> dict[str, Any]:
        """`config.json` in the current format, if it describes one of `kinds`."""
        path = self.find(CONFIG_NAME, MAX_TEXT_BYTES)
        if path is None:
            inside = sorted(path.parent.name for path in Path(str(self)).glob(f"*/{CONFIG_NAME}"))
            raise FileNotFoundError(
                f"{self} has no {CONFIG_NAME}, so it is not an hf_icv adapter or probe. Check the name and the "
                f"subfolder{f', such as {inside[0]!r}' if inside else ''}. A LoRA adapter loads with peft."
            )
        return current_config(read_config(path), kinds, str(self))

    def whole(self, read: Callable[[], Result]) -> Result:
        """What `read` makes of one save's files, though others may be saving to the folder.

        A save replaces the config before it touches the weights that the config names. So they belong together if
        the config is the same file afterwards. Holding it open keeps a new file from taking its number.
        """
        path = self._on_disk(CONFIG_NAME) if self.is_local else None
        while path is not None and path.is_file():
            with path.open("rb") as held:
                try:
                    result = read()
                    if _is_still(held, path):
                        return result
                except (OSError, ValueError):
                    if _is_still(held, path):
                        raise
        return read()

    def tensors(self, header: Header) -> dict[str, Tensor]:
        """The checked contents of the weights file that `header` names."""
        path = self.find(header.weights, MAX_WEIGHTS_BYTES)
        if path is None:
            raise FileNotFoundError(f"The weights file {header.weights} is missing from {self}. Save it again.")
        return read_tensors(path)

    def has(self, *filenames: str) -> bool:
        """Whether any of the files exists. The Hub is asked only if the cache holds none."""
        return any(map(self._on_disk, filenames)) or any(self._remote_size(name) is not None for name in filenames)

    def seems_to_have(self, filename: str) -> bool:
        """For a file that is seldom there, and so never cached: if the Hub will not say at once, it is not."""
        return self._on_disk(filename) is not None or self._is_served(filename)

    def is_only_cached(self, *filenames: str) -> bool:
        """Whether the cache holds one of the files, and the Hub would not hand it out just now."""
        cached = None if self.is_local else next(filter(self._on_disk, filenames), None)
        return cached is not None and not self._is_served(cached)

    def find(self, filename: str, limit: int) -> Path | None:
        """The file, if it exists. One that has to be downloaded must be within `limit` bytes."""
        force = not self.is_local and bool(self.options.get("force_download"))
        if not force and (path := self._on_disk(filename)):
            return path
        size = self._remote_size(filename)
        if size is None:
            return None
        check_size(size, limit, f"{filename} in {self}")
        with explained(self.name):
            return self._download(filename, force_download=force)

    def _is_served(self, filename: str) -> bool:
        try:
            return self._remote_size(filename, retry=False) is not None
        except (OSError, errors.HfHubHTTPError):
            return False

    def _resolve(self, revision: str | None) -> str | None:
        """The commit. As in transformers, the cache stands in for a Hub that is busy, down or closed to the user."""
        resolve = partial(self._api.resolve_revision, self.name, revision=revision, cache_dir=self._cache_dir)
        try:
            return resolve(local_files_only=self._offline).resolved
        except errors.RevisionNotFoundError:
            raise
        except (errors.HfHubHTTPError, errors.RevisionResolutionError) as error:
            with suppress(errors.RevisionResolutionError):
                return resolve(local_files_only=True).resolved
            answer = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
            if not (isinstance(answer, errors.HfHubHTTPError) and _is_passing(answer)):
                raise
        # The client waits and tries again for a file, though not for a repo.
        url = hf_hub_url(self.name, CONFIG_NAME, subfolder=self._subfolder, revision=revision)
        return get_hf_file_metadata(url, token=self.options.get("token"), retry_on_errors=True).commit_hash

    def _on_disk(self, filename: str) -> Path | None:
        if self.is_local:
            path = Path(self.name, self._subfolder or "", filename)
            return path if path.exists() else None
        try:
            return self._download(filename, local_files_only=True)
        except errors.EntryNotFoundError:
            return None

    def _remote_size(self, filename: str, *, retry: bool = True) -> int | None:
        if self.is_local or self._offline:
            return None
        url = hf_hub_url(self.name, filename, subfolder=self._subfolder, revision=self.commit)
        with explained(self.name):
            try:
                return get_hf_file_metadata(url, token=self.options.get("token"), retry_on_errors=retry).size or 0
            except errors.HfHubHTTPError as error:
                # The Hub names what is missing. A mirror may give a bare 404, and the commit is known to exist.
                bare = type(error) is errors.HfHubHTTPError and error.response.status_code == httpx2.codes.NOT_FOUND
                if bare or isinstance(error, errors.RemoteEntryNotFoundError):
                    return None
                raise

    def _download(self, filename: str, **how: Any) -> Path:
        where: dict[str, Any] = {"subfolder": self._subfolder, "revision": self.commit}
        return Path(self._api.hf_hub_download(self.name, filename, cache_dir=self._cache_dir, **where, **how))


def _is_still(held: BinaryIO, path: Path) -> bool:
    return os.path.samestat(os.fstat(held.fileno()), path.stat())


def _is_passing(error: errors.HfHubHTTPError) -> bool:
    """Whether the Hub is busy or down."""
    return error.response.status_code == httpx2.codes.TOO_MANY_REQUESTS or error.response.is_server_error


def check_remote_reference(name: str | None, revision: str | None, source: Source) -> None:
    """A Hub repo may name other Hub repos, and nothing on the user's disk."""
    if source.is_local or name is None:
        return
    if not is_hub_id(name):
        raise ValueError(
            f"{source} names {name!r} as its base, which is a local path here and not a Hub repo. An adapter "
            "from the Hub may not point at your disk. Load the base yourself and use from_pretrained(model, id)."
        )
    if revision is not None and (".." in revision or not re.fullmatch(r"\w[\w./-]*", revision)):
        raise ValueError(f"{source} names the base revision {revision!r}, which is no branch, tag or commit.")


@contextmanager
def explained(repo_id: str) -> Iterator[None]:
    """Turn the Hub client's errors into ones that name the cause and the cure."""
    try:
        yield
    except errors.GatedRepoError as error:
        raise PermissionError(f"{repo_id!r} is gated. Ask for access, and log in or pass token=.") from error
    except errors.RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"{repo_id!r} was not found: there is no such folder, and no such repo on the Hub. Check the "
            "name. For a private repo, log in with `hf auth login` or pass token=."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise FileNotFoundError(f"The Hub repo {repo_id!r} has no such revision. Check its name.") from error
    except (errors.RevisionResolutionError, errors.LocalEntryNotFoundError, httpx2.TransportError) as error:
        raise ConnectionError(
            f"Cannot reach the Hub for {repo_id!r}, which is neither a folder nor in the cache. Check the "
            f"connection, HF_ENDPOINT, and whether offline mode is on. ({error})"
        ) from error
    except errors.HfHubHTTPError as error:
        if not _is_passing(error):
            raise
        raise ConnectionError(
            f"The Hub answered {error.response.status_code} for {repo_id!r}, so it is busy or down. Try again later."
        ) from error
