"""Upload artifacts to a Hub repo in one commit."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import PurePosixPath
from typing import TypedDict, Unpack

from huggingface_hub import CommitInfo, CommitOperationAdd, HfApi, errors

from hf_icv.backbone.identity import is_hub_id
from hf_icv.backbone.workers import is_helper
from hf_icv.store.card import read_readme, write_card
from hf_icv.store.fetch import HubOptions, Source, explained
from hf_icv.store.format import CARD_NAME, CONFIG_NAME, MAX_TEXT_BYTES, Artifact, Header, check_replaceable, read_config
from hf_icv.store.loading import check_is_base

_RETRIES = 3  # of a commit to a repo that others keep changing


class PushOptions(TypedDict, total=False):
    private: bool | None
    """Whether a new repo is private. `True` refuses a repo that is public already."""
    revision: str | None
    """The branch to commit to, which is created if need be."""
    commit_message: str | None
    commit_description: str | None
    create_pr: bool
    token: str | bool | None
    base_model: str | None
    """The Hub id to store for a base model that was loaded from a folder."""


def push(
    artifacts: Mapping[str, Artifact], repo_id: str, notes: str = "", **options: Unpack[PushOptions]
) -> CommitInfo | None:
    """`artifacts` maps a subfolder, or "" for the root, to what goes there. `notes` is a folder's README."""
    if is_helper():
        return None
    if unknown := options.keys() - PushOptions.__annotations__.keys():
        raise TypeError(f"Unknown option {min(unknown)!r}. The options are {list(PushOptions.__annotations__)}.")
    token, revision = options.get("token"), options.get("revision")
    headers = {place: _public(item.header, options.get("base_model"), token) for place, item in artifacts.items()}
    api = HfApi(token=token, library_name="hf_icv")

    def commit(repo_id: str) -> CommitInfo:
        parent, operations = _head_of(api, repo_id, revision), []
        for place, artifact in artifacts.items():
            header = headers[place]
            existing = _inspect_remote(repo_id, place, header, parent, token) if parent else ""
            location = f'"{repo_id}", subfolder="{place}"' if place else f'"{repo_id}"'
            files = {
                CONFIG_NAME: header.to_json(),
                header.weights: artifact.weights(),
                CARD_NAME: write_card(artifact.card(header, location), existing, notes).encode("utf-8", "replace"),
                **artifact.files,
            }
            operations += [CommitOperationAdd(str(PurePosixPath(place, name)), files[name]) for name in files]
        return api.create_commit(
            repo_id,
            operations,
            commit_message=options.get("commit_message") or "Upload with hf_icv",
            commit_description=options.get("commit_description"),
            revision=revision,
            create_pr=options.get("create_pr"),
            parent_commit=parent,  # so that an edit made since the README was read fails this, and is read too
        )

    with explained(repo_id):
        repo_id = _prepare_repo(api, repo_id, options.get("private"), revision)
        for _ in range(_RETRIES):
            try:
                return commit(repo_id)
            except errors.HfHubHTTPError as error:
                if error.response.status_code not in (HTTPStatus.PRECONDITION_FAILED, HTTPStatus.CONFLICT):
                    raise
        return commit(repo_id)


def _public(header: Header, base_model: str | None, token: str | bool | None) -> Header:
    """The header as others will load it: with ids that the Hub knows, and no path of this machine."""
    if base_model not in (None, header.base_model_name_or_path):
        header = header.having(base_model_name_or_path=base_model, base_revision=None)
    base, lora = header.base_model_name_or_path, header.lora_name_or_path
    if base is None or not is_hub_id(base):
        raise ValueError(
            f"Pushing needs the base model's Hub id, but the base is {base!r}, which "
            "nobody else can load. Give the id: base_model='org/name', or --base-model on the command line."
        )
    if lora is not None and not is_hub_id(lora):
        raise ValueError(
            f"The base's LoRA adapter is the local folder {lora!r}. Push it first, and set "
            "the config's lora_name_or_path to its Hub id."
        )
    try:
        # A gated repo is there for those who ask.
        with suppress(PermissionError), _uncached(base, revision=header.base_revision, token=token) as repo:
            check_is_base(repo, header)
        if lora is not None:
            with suppress(PermissionError), _uncached(lora, revision=header.lora_revision, token=token) as repo:
                if not repo.has("adapter_config.json"):
                    raise ValueError(f"{lora!r} holds no PEFT adapter.")
    except (FileNotFoundError, ValueError) as error:
        raise ValueError(
            f"Nobody could load this from the Hub, so nothing was pushed. {error} To name another base, pass "
            "base_model='org/name', or --base-model on the command line."
        ) from error
    return header


def _prepare_repo(api: HfApi, repo_id: str, private: bool | None, revision: str | None) -> str:
    """Create the repo and the branch where they are missing, and return the repo's full id."""
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if private and api.repo_info(repo_id).private is False:
        raise ValueError(
            f"private=True, but {repo_id!r} exists and is public, so nothing was pushed. Make it private in its "
            "settings on the Hub, or choose another name."
        )
    # Look first, since someone who opens a pull request may not create branches.
    if (
        revision not in (None, "main")
        and not str(revision).startswith("refs/")
        and not _head_of(api, repo_id, revision)
    ):
        api.create_branch(repo_id, branch=str(revision), exist_ok=True)
    return repo_id


def _head_of(api: HfApi, repo_id: str, revision: str | None) -> str | None:
    """The branch's latest commit, if it has one."""
    try:
        return api.repo_info(repo_id, revision=revision).sha
    except errors.RevisionNotFoundError:
        return None


def _inspect_remote(repo_id: str, place: str, header: Header, commit: str, token: str | bool | None) -> str:
    """Refuse to overwrite something else, and return the README that is there, if any."""
    with _uncached(repo_id, subfolder=place, revision=commit, token=token) as source:
        if source.find("adapter_config.json", MAX_TEXT_BYTES):
            raise FileExistsError(f"{source} holds a PEFT adapter, which would load instead. Use another repo.")
        if config := source.find(CONFIG_NAME, MAX_TEXT_BYTES):
            check_replaceable(read_config(config), header.kind, f"the Hub repo {source}")
        readme = source.find(CARD_NAME, MAX_TEXT_BYTES)
        return read_readme(readme) if readme else ""


@contextmanager
def _uncached(repo_id: str, **options: Unpack[HubOptions]) -> Iterator[Source]:
    """The repo as others see it. This machine's cache could stand in for one that has changed or gone."""
    with tempfile.TemporaryDirectory() as cache:
        options["cache_dir"] = cache
        yield Source(repo_id, remote=True, **options)
