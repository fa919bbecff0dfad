"""Render a model card, and put it into a README without losing, changing or repeating what a user wrote there."""

import difflib
import hashlib
import html
import io
import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from hf_icv.backbone.heads import HEADS
from hf_icv.backbone.identity import Base, is_hub_id

_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n(.*?)^---[ \t]*(?:\n|\Z)", re.DOTALL | re.MULTILINE)
_GENERATED = re.compile(r"<!-- hf_icv card (\w{12})([^>]{0,999})-->\n(.*?)<!-- end of hf_icv card -->\n?", re.DOTALL)
_PUSHED = re.compile(r"<!-- hf_icv notes pushed from a folder:([\w ]*) -->\n?")
_PARAGRAPH = re.compile(r"(?:^```.*\n(?:.*\n)*?```.*\n?|^.*\S.*\n?)+", re.MULTILINE)  # a code block counts as one line
_DERIVED_KEYS = ("base_model", "base_model_relation", "library_name")
_SAME_PARAGRAPH = 0.5  # the share of letters that two wordings of one paragraph have in common
_LISTS = ("tags", "model-index")


@dataclass(frozen=True)
class Card:
    metadata: Mapping[str, Any]
    body: str


def as_text(value: Any) -> str:
    """Markdown that shows `value` as it is, on one line, in a paragraph or a table cell."""
    line = "".join(" " if unicodedata.category(char) in ("Cc", "Zl", "Zp") else char for char in str(value))
    return re.sub(r"([\\`*_\[\]|~$#:])", r"\\\1", html.escape(line, quote=False))


def render_card(template: str, base: Base, metadata: Mapping[str, Any], **values: Any) -> Card:
    """Fill one of the package's templates. A base model is named only if it is on the Hub."""
    environment = Environment(
        loader=PackageLoader("hf_icv.store"), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["text"] = as_text
    base_id, lora_id = (
        name if is_hub_id(name) else None for name in (base.base_model_name_or_path, base.lora_name_or_path)
    )
    body = environment.get_template(template).render(base=base, base_id=base_id, lora_id=lora_id, **values)
    relation = {"base_model": base_id, "base_model_relation": "adapter"} if base_id else {}
    return Card({"library_name": "hf_icv", **relation, **metadata}, body.strip() + "\n")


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
    own_task = metadata.get("pipeline_tag") not in (None, *(head.pipeline_tag for head in HEADS))
    kept = (*_LISTS, "pipeline_tag") if own_task else _LISTS
    metadata.update({key: value for key, value in card.metadata.items() if key not in kept})
    # Our own results describe the vector that is being replaced. Results that a user entered stay.
    results = [entry for entry in _listed(metadata, "model-index") if not _is_ours(entry)]
    metadata["tags"] = _union(_listed(metadata, "tags"), card.metadata.get("tags", []))
    metadata["model-index"] = [*card.metadata.get("model-index", []), *results]
    if not metadata["model-index"]:
        del metadata["model-index"]

    _yaml().dump(metadata, front := io.StringIO())
    parts = " ".join(_digest(text)[:6] for text in _paragraphs(card.body))  # to tell later which were edited
    pushed = f"<!-- hf_icv notes pushed from a folder: {' '.join(sorted(notes.pushed))} -->\n" if notes.pushed else ""
    return (
        f"---\n{front.getvalue()}---\n{notes.before}"
        f"<!-- hf_icv card {_digest(card.body)}: saving again rewrites it, so write above or below ({parts}) -->\n"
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
    if generated[1] != _digest(generated[3]):
        said = {*_paragraphs(card.body), *_paragraphs(notes.after)}
        edited = [text for text in _paragraphs(generated[3]) if _digest(text)[:6] not in generated[2]]
        notes.after = _joined([text for text in edited if text not in said]) + notes.after
    return notes


def _merge(remote: _Notes, local: _Notes) -> None:
    """Bring over what has changed in the folder since the last push. What has changed on the Hub stays."""
    pushed = set()
    for key in (key for key in local.metadata if key not in (*_DERIVED_KEYS, "pipeline_tag")):
        values = _listed(local.metadata, key) if key in _LISTS else [local.metadata[key]]
        digests = [_digest(repr((key, value))) for value in values]
        pushed.update(digests)
        if new := [value for value, digest in zip(values, digests, strict=True) if digest not in remote.pushed]:
            remote.metadata[key] = _union(_listed(remote.metadata, key), new) if key in _LISTS else new[0]
    known = remote.pushed | _numbered(remote.before).keys() | _numbered(remote.after).keys()
    remote.before = _merge_prose(remote.before, local.before, known, remote.pushed)
    remote.after = _merge_prose(remote.after, local.after, known, remote.pushed)
    remote.pushed = pushed | _numbered(local.before).keys() | _numbered(local.after).keys()


def _merge_prose(remote: str, local: str, known: set[str], pushed: set[str]) -> str:
    """A new paragraph goes after the one that it follows in `local`, and replaces its own earlier wording."""
    theirs, ours = _numbered(remote), _numbered(local)
    order, place = list(theirs), 0
    for digest, text in ours.items():
        if digest not in known:
            gone = {theirs[old]: old for old in order if old in pushed and old not in ours}
            for earlier in difflib.get_close_matches(text, gone, 1, _SAME_PARAGRAPH):
                order.pop(place := order.index(gone[earlier]))
            order.insert(place, digest)
        if digest in order:
            place = order.index(digest) + 1
    return remote if order == list(theirs) else _joined([ours.get(digest) or theirs[digest] for digest in order])


def _numbered(text: str) -> dict[str, str]:
    """The paragraphs by their digests. One that is repeated has another digest each time."""
    counts: dict[str, Iterator[int]] = defaultdict(itertools.count)
    return {_digest(f"{next(counts[paragraph])} {paragraph}"): paragraph for paragraph in _paragraphs(text)}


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
