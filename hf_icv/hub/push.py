"""Upload artifacts to a Hub repo in one commit."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import TypedDict, Unpack

from huggingface_hub import CommitInfo, CommitOperationAdd, HfApi, errors

from hf_icv.hub.card import write_card
from hf_icv.hub.fetch import Source, explained
from hf_icv.hub.format import (
    CARD_NAME,
    CONFIG_NAME,
    MAX_TEXT_BYTES,
    Artifact,
    Header,
    check_replaceable,
    read_config,
)
from hf_icv.hub.save import read_readme
from hf_icv.models.identity import is_hub_id
from hf_icv.models.workers import is_helper


class PushOptions(TypedDict, total=False):
    private: bool | None
    """Whether a new repo is private."""
    revision: str | None
    """The branch to commit to, which is created if need be."""
    commit_message: str | None
    commit_description: str | None
    create_pr: bool
    token: str | bool | None
    base_model: str | None
    """The Hub id to store for a base model that was loaded from a folder."""


def push(
    artifacts: Mapping[str, Artifact], repo_id: str, notes: Sequence[str] = (), **options: Unpack[PushOptions]
) -> CommitInfo | None:
    """`artifacts` maps a subfolder, or "" for the root, to what goes there. `notes` are READMEs to keep."""
    if is_helper():
        return None
    if unknown := options.keys() - PushOptions.__annotations__.keys():
        raise TypeError(f"Unknown option {min(unknown)!r}. The options are {list(PushOptions.__annotations__)}.")
    headers = {place: _public(item.header, options.get("base_model")) for place, item in artifacts.items()}
    token, revision = options.get("token"), options.get("revision")
    api = HfApi(token=token, library_name="hf_icv")
    with explained(repo_id):
        repo_id = api.create_repo(repo_id, private=options.get("private"), exist_ok=True).repo_id
        if revision not in (None, "main") and not str(revision).startswith("refs/"):
            _ensure_branch(api, repo_id, str(revision))

        operations = []
        for place, artifact in artifacts.items():
            header = headers[place]
            readmes = _inspect_remote(repo_id, place, header, revision, token)
            location = f'"{repo_id}", subfolder="{place}"' if place else f'"{repo_id}"'
            readme = write_card(artifact.card(header, location), *readmes, *notes)
            files = {
                CONFIG_NAME: header.to_json(),
                header.weights: artifact.weights(),
                CARD_NAME: readme.encode("utf-8", "replace"),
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
        )


def _public(header: Header, base_model: str | None) -> Header:
    """The header as others will load it: with Hub ids, and no path of this machine."""
    if base_model not in (None, header.base_model_name_or_path):
        header = header.model_copy(update={"base_model_name_or_path": base_model, "base_revision": None})
    if not is_hub_id(header.base_model_name_or_path):
        raise ValueError(
            f"Pushing needs the base model's Hub id, but the base is {header.base_model_name_or_path!r}, which "
            "nobody else can load. Give the id: base_model='org/name', or --base-model on the command line."
        )
    if header.lora_name_or_path is not None and not is_hub_id(header.lora_name_or_path):
        raise ValueError(
            f"The base's LoRA adapter is the local folder {header.lora_name_or_path!r}. Push it first, and set "
            "the config's lora_name_or_path to its Hub id."
        )
    return header


def _ensure_branch(api: HfApi, repo_id: str, branch: str) -> None:
    """Look first, since someone who opens a pull request may not create branches."""
    try:
        api.repo_info(repo_id, revision=branch)
    except errors.RevisionNotFoundError:
        api.create_branch(repo_id, branch=branch, exist_ok=True)


def _inspect_remote(
    repo_id: str, place: str, header: Header, revision: str | None, token: str | bool | None
) -> list[str]:
    """Refuse to overwrite something else, and return the README that is there, if any."""
    # An empty cache: a stale copy from the real one could hide a change.
    with tempfile.TemporaryDirectory() as cache:
        try:
            source = Source(repo_id, remote=True, subfolder=place, revision=revision, token=token, cache_dir=cache)
        except FileNotFoundError:  # nothing has been committed yet
            return []
        if source.find("adapter_config.json", MAX_TEXT_BYTES):
            raise FileExistsError(f"{source} holds a PEFT adapter, which would load instead. Use another repo.")
        if config := source.find(CONFIG_NAME, MAX_TEXT_BYTES):
            check_replaceable(read_config(config), header.kind, f"the Hub repo {source}")
        readme = source.find(CARD_NAME, MAX_TEXT_BYTES)
        return read_readme(readme) if readme else []
