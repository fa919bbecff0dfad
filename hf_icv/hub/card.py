"""Write a model card into a README, without losing what a user wrote there."""

import hashlib
import html
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from hf_icv.models.identity import Base, is_hub_id

_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n(.*?)^---[ \t]*(?:\n|\Z)", re.DOTALL | re.MULTILINE)
_GENERATED = re.compile(r"<!-- hf_icv card (\w{12})[^>]{0,99}-->\n(.*?)<!-- end of hf_icv card -->\n?", re.DOTALL)
_DERIVED_KEYS = ("base_model", "base_model_relation", "library_name")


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
        loader=PackageLoader("hf_icv.hub"), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["text"] = as_text
    base_id, lora_id = (
        name if is_hub_id(name) else None for name in (base.base_model_name_or_path, base.lora_name_or_path)
    )
    body = environment.get_template(template).render(base=base, base_id=base_id, lora_id=lora_id, **values)
    relation = {"base_model": base_id, "base_model_relation": "adapter"} if base_id else {}
    return Card({"library_name": "hf_icv", **relation, **metadata}, body.strip() + "\n")


def write_card(card: Card, *readmes: str) -> str:
    """The README for `card`, with the metadata and prose that users put in the existing `readmes`."""
    metadata: dict[str, Any] = {}
    before = after = ""
    for readme in readmes:
        header, prose_before, prose_after = _split(readme)
        metadata |= header
        before += "" if prose_before.strip() in before + after else prose_before
        after += "" if prose_after.strip() in before + after else prose_after

    merged = {key: value for key, value in metadata.items() if key not in _DERIVED_KEYS} | dict(card.metadata)
    merged["tags"] = _listed(card.metadata, "tags")
    merged["tags"] += [tag for tag in _listed(metadata, "tags") if tag not in merged["tags"]]
    # Our own results describe the vector that is being replaced. Results that a user entered stay.
    others = [entry for entry in _listed(metadata, "model-index") if not _is_ours(entry)]
    merged["model-index"] = _listed(card.metadata, "model-index") + others
    if not merged["model-index"]:
        del merged["model-index"]

    return (
        f"---\n{yaml.safe_dump(merged, sort_keys=False)}---\n{before}"
        f"<!-- hf_icv card {_digest(card.body)}: saving again rewrites it, so write above or below -->\n"
        f"{card.body}<!-- end of hf_icv card -->\n{after}"
    )


def _split(readme: str) -> tuple[dict[str, Any], str, str]:
    """A README's metadata, and the user's prose before and after the generated part."""
    readme = readme.removeprefix("\ufeff").replace("\r\n", "\n")
    metadata = {}
    if front := _FRONT_MATTER.match(readme):
        try:
            parsed = yaml.safe_load(front[1])
        except (yaml.YAMLError, ValueError, RecursionError):
            parsed = None
        if isinstance(parsed, dict):  # otherwise it is kept, as prose
            metadata, readme = parsed, readme[front.end() :]
    generated = _GENERATED.search(readme)
    if generated is None:
        return metadata, readme.rstrip("\n") + "\n\n", ""
    # If the user edited the generated part, it is theirs now.
    edited = "" if generated[1] == _digest(generated[2]) else "\n" + generated[2]
    return metadata, readme[: generated.start()], edited + readme[generated.end() :]


def _listed(metadata: Mapping[str, Any], key: str) -> list[Any]:
    value = metadata.get(key) or []
    return list(value) if isinstance(value, list) else [value]


def _is_ours(entry: Any) -> bool:
    return isinstance(entry, dict) and str(entry.get("name")).startswith("hf_icv ")


def _digest(body: str) -> str:
    return hashlib.sha256(body.encode("utf-8", "replace")).hexdigest()[:12]
