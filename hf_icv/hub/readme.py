"""Put a card into a README, and neither lose, change nor repeat what a user wrote there."""

import hashlib
import io
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from hf_icv.hub.card import Card

_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n(.*?)^---[ \t]*(?:\n|\Z)", re.DOTALL | re.MULTILINE)
_GENERATED = re.compile(r"<!-- hf_icv card (\w{12})[^>]{0,99}-->\n(.*?)<!-- end of hf_icv card -->\n?", re.DOTALL)
_PUSHED = re.compile(r"<!-- hf_icv notes pushed from a folder:([\w ]*) -->\n?")
_PARAGRAPH = re.compile(r"(?:^```.*\n(?:.*\n)*?```.*\n?|^.*\S.*\n?)+", re.MULTILINE)  # a code block counts as one line
_DERIVED_KEYS = ("base_model", "base_model_relation", "library_name")
_LISTS = ("tags", "model-index")


@dataclass
class _Notes:
    """The user's part of a README."""

    metadata: dict[Any, Any] = field(default_factory=dict)
    before: str = ""
    after: str = ""
    pushed: set[str] = field(default_factory=set)
    """Digests of the paragraphs and the metadata that the last push took from a folder."""


def read_readme(path: Path) -> str:
    """Empty if there is none. Bytes that are not UTF-8 survive the round trip."""
    return path.read_text("utf-8", "surrogateescape") if path.is_file() else ""


def write_card(card: Card, readme: str, from_folder: str = "") -> str:
    """`readme` with `card` in place of its generated part, and the user's notes in `from_folder` merged in."""
    notes = _read_notes(readme, card)
    if from_folder:
        _merge(notes, _read_notes(from_folder, card))
    metadata = notes.metadata
    for key in _DERIVED_KEYS - card.metadata.keys():
        metadata.pop(key, None)
    metadata.update({key: value for key, value in card.metadata.items() if key not in _LISTS})
    # Our own results describe the vector that is being replaced. Results that a user entered stay.
    results = [entry for entry in _listed(metadata, "model-index") if not _is_ours(entry)]
    metadata["tags"] = _union(_listed(metadata, "tags"), card.metadata.get("tags", []))
    metadata["model-index"] = [*card.metadata.get("model-index", []), *results]
    if not metadata["model-index"]:
        del metadata["model-index"]

    _yaml().dump(metadata, front := io.StringIO())
    pushed = f"<!-- hf_icv notes pushed from a folder: {' '.join(sorted(notes.pushed))} -->\n" if notes.pushed else ""
    return (
        f"---\n{front.getvalue()}---\n{notes.before}"
        f"<!-- hf_icv card {_digest(card.body)}: saving again rewrites it, so write above or below -->\n"
        f"{card.body}<!-- end of hf_icv card -->\n{pushed}{notes.after}"
    )


def _yaml() -> YAML:
    """It writes back what it read as it was spelt, comments too."""
    yaml = YAML()
    yaml.preserve_quotes, yaml.allow_duplicate_keys, yaml.width = True, True, 2**16
    return yaml


def _read_notes(readme: str, card: Card) -> _Notes:
    notes, readme = _Notes(), readme.removeprefix("\ufeff").replace("\r\n", "\n")
    notes.pushed, readme = set(" ".join(_PUSHED.findall(readme)).split()), _PUSHED.sub("", readme)
    if front := _FRONT_MATTER.match(readme):
        try:
            parsed = _yaml().load(front[1])
        except (YAMLError, ValueError, RecursionError):
            parsed = None
        if isinstance(parsed, dict):  # otherwise it is kept, as prose
            notes.metadata, readme = parsed, readme[front.end() :]
    generated = _GENERATED.search(readme)
    if generated is None:
        notes.before = readme.rstrip("\n") + "\n\n"
        return notes
    notes.before, notes.after = readme[: generated.start()], readme[generated.end() :]
    if generated[1] != _digest(generated[2]):  # it was edited, so keep what the new card does not say
        said = {*_paragraphs(card.body), *_paragraphs(notes.after)}
        notes.after = _joined([text for text in _paragraphs(generated[2]) if text not in said]) + notes.after
    return notes


def _merge(remote: _Notes, local: _Notes) -> None:
    """Bring over what has changed in the folder since the last push. What has changed on the Hub stays."""
    own = [key for key in local.metadata if key not in _DERIVED_KEYS]
    entries = {key: _digest(repr((key, local.metadata[key]))) for key in own if key not in (*_LISTS, "pipeline_tag")}
    for key in own:
        if key in _LISTS:
            remote.metadata[key] = _union(_listed(remote.metadata, key), _listed(local.metadata, key))
        elif entries.get(key) not in remote.pushed:
            remote.metadata[key] = local.metadata[key]
    if written := _paragraphs(f"{local.before}\n\n{local.after}"):
        there = set(_paragraphs(f"{remote.before}\n\n{remote.after}"))
        known = remote.pushed | set(map(_digest, there))
        withdrawn = remote.pushed - set(map(_digest, written))
        remote.before = _merge_prose(remote.before, local.before, known, withdrawn)
        remote.after = _merge_prose(remote.after, local.after, known, withdrawn)
    if written or entries:
        remote.pushed = {*map(_digest, written), *entries.values()}


def _merge_prose(remote: str, local: str, known: set[str], withdrawn: set[str]) -> str:
    """Each new paragraph goes after the one that it follows in `local`. The sets hold digests."""
    merged = [text for text in _paragraphs(remote) if _digest(text) not in withdrawn]
    place = 0
    for text in _paragraphs(local):
        if _digest(text) not in known:
            merged.insert(place, text)
        if text in merged[place:]:
            place = merged.index(text, place) + 1
    return remote if merged == _paragraphs(remote) else _joined(merged)


def _paragraphs(text: str) -> list[str]:
    return [paragraph.rstrip("\n") for paragraph in _PARAGRAPH.findall(text)]


def _joined(paragraphs: list[str]) -> str:
    return "".join(f"\n{paragraph}\n" for paragraph in paragraphs) + "\n" * bool(paragraphs)


def _listed(metadata: dict[Any, Any], key: str) -> list[Any]:
    value = metadata.get(key) or []
    return value if isinstance(value, list) else [value]


def _union(first: list[Any], second: list[Any]) -> list[Any]:
    """`first` itself, extended, so that it keeps its style and its comments."""
    first.extend([item for item in second if item not in first])
    return first


def _is_ours(entry: Any) -> bool:
    return isinstance(entry, dict) and str(entry.get("name")).startswith("hf_icv ")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "replace")).hexdigest()[:12]
