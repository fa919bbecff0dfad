"""What the visitor's browser does by itself: it keeps what they typed, and holds back what is too large to send."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gradio as gr

from hf_icv.serve.errors import Refusal
from hf_icv.serve.guard import MAX_BODY_BYTES

Values = dict[Any, Any]
"""Each component's value, as Gradio gives and takes them."""

_MOST_BYTES = MAX_BODY_BYTES * 2 // 5  # an event has up to two long texts
_HELD_BACK = {"too_large": True}
# Gradio would report the server's refusal of the whole event as a broken connection.
HOLD_BACK_LARGE_TEXTS = (
    f"(...all) => all.map(one => new Blob([JSON.stringify(one)]).size > {_MOST_BYTES} ? {json.dumps(_HELD_BACK)} : one)"
)


def script(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def text_of(value: Any, what: str) -> str:
    """A field's text, as it comes from `HOLD_BACK_LARGE_TEXTS`."""
    if value == _HELD_BACK:
        raise Refusal(f"{what} is over the limit of {_MOST_BYTES // 1000} kB. Shorten it.")
    return str(value or "")


def keep_in_browser(page: gr.Blocks, fields: Mapping[str, Any]) -> None:
    """Store each field under its name as it changes, and bring it back with the page."""
    keys = [f"hf_icv.{name}" for name in fields]
    for key, field in zip(keys, fields.values(), strict=True):
        field.elem_id = key  # for connection.js
        field.change(None, field, js=f"value => {{ localStorage[{json.dumps(key)}] = JSON.stringify(value) }}")
    restore = f"(...now) => {json.dumps(keys)}.map((key, at) => JSON.parse(localStorage[key] ?? 'null') ?? now[at])"
    page.load(None, list(fields.values()), list(fields.values()), js=restore)


def keep_tabs_open(page: gr.Blocks) -> None:
    """Gradio reloads a page whose connection was cut, which would put the visitor back on the first tab."""
    groups = [block for block in page.blocks.values() if isinstance(block, gr.Tabs)]
    ids = [[tab.id for tab in group.children if isinstance(tab, gr.Tab) and tab.visible] for group in groups]
    page.load(None, None, groups, js=f"() => ({script('tabs.js')})({json.dumps(ids)})")
