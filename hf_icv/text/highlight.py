"""Show users' text as text, plain or coloured by a score, in a terminal or a notebook."""

import html
import re
from typing import Any

from rich.text import Text

# Control characters other than tab and newline, and the ones that reorder the text around them.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(value: Any) -> Text:
    """Rich reads no markup in a `Text`, and the terminal gets escape sequences spelled out."""
    return Text(_UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(value)))


class TokenScores(list[tuple[str, float]]):
    """`(piece, probability)` for each token. A notebook, or `rich.print`, shows the text coloured by them."""

    def __rich__(self) -> Text:
        return Text.assemble(*((plain(piece).plain, f"black on {_colour(score)}") for piece, score in self))

    def _repr_html_(self) -> str:
        spans = (
            f'<span style="background:{_colour(score)}" title="{score:.2f}">{html.escape(plain(piece).plain)}</span>'
            for piece, score in self
        )
        # The classes keep Jupyter from reading dollar signs as mathematics.
        opening = '<div class="tex2jax_ignore mathjax_ignore" style="white-space:pre-wrap;color:black">'
        return f"{opening}{''.join(spans)}</div>"


def _colour(score: float) -> str:
    """From white to orange, under which black stays legible in any theme."""
    return f"#ff{round(255 - 115 * score):02x}{round(255 - 255 * score):02x}"
