"""The page's own HTML. Whatever a visitor, a model or an adapter's author wrote is escaped here."""

import html

from hf_icv.text.highlight import plain


def escaped(text: object) -> str:
    return html.escape(plain(text).plain)


def paragraph(text: object, kind: str = "remark") -> str:
    return f'<p class="{kind}">{escaped(text)}</p>' if text else ""


def mistake(text: object) -> str:
    return f'<p class="mistake" role="alert">{escaped(text)}</p>'
