"""The page's own HTML: remarks, and probes' readings. Whatever a visitor, a model or an author wrote is escaped."""

import html
import re
from collections.abc import Iterable, Sequence
from typing import Any

from hf_icv.adapter.config import SteeringConfig
from hf_icv.data.table import Table
from hf_icv.evaluation.preview import Sight
from hf_icv.probes.answer.probe import AnswerProbe
from hf_icv.probes.base import BaseProbe
from hf_icv.probes.concept.probe import ConceptProbe
from hf_icv.probes.truth.probe import Probe
from hf_icv.progress import following_progress
from hf_icv.serve.catalog import Catalog
from hf_icv.serve.engine import Piece
from hf_icv.serve.job import Reading
from hf_icv.serve.playground.conversation import STEERED, TITLES
from hf_icv.text.highlight import TokenScores, plain
from hf_icv.text.passages import FENCED
from hf_icv.text.sentences import sentences
from hf_icv.tokens.prompts import Messages, question_of

_MOST_SENTENCES = 12
_SHOWN_TOKENS = 6
_SHOWN_ROWS, _SHOWN_CHARACTERS = 4, 200
_LIST_MARK = re.compile(r"^[ \t]*(\d+\.|[-*•])[ \t]+", re.MULTILINE)


def escaped(text: object) -> str:
    return html.escape(plain(text).plain)


def bubble(text: str) -> str:
    """A chatbot takes its text for HTML, even with Markdown off, and removes any indentation that it can see."""
    return re.sub(r"^ |[\t\n]", lambda space: f"&#{ord(space[0])};", escaped(text))


def first_rows(table: Table) -> str:
    rows = ([row.get(at) or "" for at in range(len(table.columns))] for row in table.rows[:_SHOWN_ROWS])
    return _table(table.columns, rows) + paragraph(f"Rows in all: {len(table.rows)}")


def first_sights(sights: Sequence[Sight]) -> str:
    return _table(["Prompt", *TITLES], (sight[:3] for sight in sights[:_SHOWN_ROWS])) if sights else ""


def _table(headings: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    def line(tag: str, cells: Iterable[object]) -> str:
        texts = (text[:_SHOWN_CHARACTERS] + "…" * (len(text) > _SHOWN_CHARACTERS) for text in map(str, cells))
        return f"<tr>{''.join(f'<{tag}>{escaped(text)}</{tag}>' for text in texts)}</tr>"

    return f"<table class='shown'>{line('th', headings)}{''.join(line('td', row) for row in rows)}</table>"


def paragraph(text: object, kind: str = "remark") -> str:
    return f'<p class="{kind}">{escaped(text)}</p>' if text else ""


def mistake(text: object) -> str:
    return f'<p class="mistake" role="alert">{escaped(text)}</p>'


def favourites(config: SteeringConfig) -> str:
    """The tokens that an adapter moves most, if its card has them."""
    if config.explanation is None:
        return ""
    both = config.explanation.promoted, config.explanation.suppressed
    more, less = (
        ", ".join(f"“{each.token.strip()}”" for each in side[:_SHOWN_TOKENS] if each.token.strip()) for side in both
    )
    return paragraph(f"More of {more}. Less of {less}.")


def live_readings(catalog: Catalog, side: int, pieces: Sequence[Piece]) -> str:
    """What each concept probe has made of a reply so far."""
    said = [piece for piece in pieces if piece.text]
    return "".join(
        _box(name, side, _concept(probe, pieces[-1].readings[name], ((p.text, p.readings[name].latest) for p in said)))
        for name, probe in catalog.concepts.items()
        if said
    )


def final_readings(catalog: Catalog, side: int, chat: Messages) -> str:
    """What the other probes make of the chat's last reply. A kind that has no view of its own shows its score."""
    with following_progress(lambda _: None):  # and not in the server's log
        return "".join(
            _box(name, side, _reading(catalog, probe, side, chat))
            for name, probe in catalog.probes.items()
            if question_of(chat).strip() and name not in catalog.concepts
        )


def _box(name: str, side: int, inside: str) -> str:
    return f'<div class="reading"><b>Probe: {escaped(name)}, on the {TITLES[side].lower()} reply</b>{inside}</div>'


def _reading(catalog: Catalog, probe: BaseProbe[Any], side: int, chat: Messages) -> str:
    reply = question_of(chat)
    if isinstance(probe, AnswerProbe) and side == STEERED:  # a new style is unlikely, and so would look wrong
        return paragraph("It can judge only an answer in the model's own words, so it reads the unsteered reply.")
    try:
        if isinstance(probe, AnswerProbe):
            return _doubt(float(probe.score(catalog.steered.base_model, catalog.tokenizer, [chat])))
        if isinstance(probe, Probe):
            return _truth(catalog, probe, reply)
        (score,) = probe.score(catalog.steered.base_model, catalog.tokenizer, [reply])
        return paragraph(f"The reply scores {score:.0%}.")
    except ValueError as error:
        return paragraph(f"It cannot read this reply. {error}")


def _concept(probe: ConceptProbe, reading: Reading, scores: Iterable[tuple[str, float]]) -> str:
    verdict = f"{'reaches' if reading.flagged else 'is under'} the threshold of {probe.threshold:.0%}"
    about = f"Orange marks “{probe.name}”. The reply scores {reading.score:.0%}, which {verdict}."
    return paragraph(about) + TokenScores(scores)._repr_html_()


def _doubt(right: float) -> str:
    mark = ' <span class="mark">doubtful</span>' if right < 0.5 else ""
    return f"<p>If this is a question of fact, the answer is <b>{right:.0%}</b> likely to be right.{mark}</p>"


def _truth(catalog: Catalog, probe: Probe, reply: str) -> str:
    lines = _LIST_MARK.sub("", FENCED.sub("\n", reply)).splitlines()
    every = [sentence.strip() for line in lines for sentence in sentences(line) if sentence.strip()]
    if not (read := every[:_MOST_SENTENCES]):
        return paragraph("The reply is all code, which states nothing.")
    found = probe.assess(catalog.steered.base_model, catalog.tokenizer, read)
    rows = map(_row, read, found.probability.tolist(), found.unfamiliar.tolist())
    which = "each sentence" if read == every else f"each of the first {len(read)} sentences"
    about = f"How surely the model takes {which} to be true."
    if found.unfamiliar.any():
        about += " An unfamiliar one stays near 50%, since the probe was not tested on its kind."
    return f"{paragraph(about)}<ul>{''.join(rows)}</ul>"


def _row(sentence: str, probability: float, unfamiliar: bool) -> str:
    row = f"<b>{probability:.0%}</b> {escaped(sentence)}"
    return f'<li class="doubtful">{row} <span class="mark">unfamiliar</span></li>' if unfamiliar else f"<li>{row}</li>"
