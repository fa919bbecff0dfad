"""Render a model card from a template."""

import html
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from hf_icv.backbone.identity import Base, is_hub_id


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
