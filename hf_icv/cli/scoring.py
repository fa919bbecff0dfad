"""`hf-icv probe score`"""

import json
import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from typer import Argument, BadParameter, Option

from hf_icv import cli
from hf_icv.cli import options as o
from hf_icv.cli.output import note, report_scores
from hf_icv.quality import warn_of_quality

Columns: TypeAlias = dict[str, Sequence[Any]]
Scorer: TypeAlias = Callable[[list[Any]], Columns]

_JSON_LINES = (".jsonl", ".ndjson")
_AT_ONCE = 64


def score(
    probe: Annotated[str, Argument(metavar="ID", help="The probe: a folder or a Hub id.")],
    file: o.Statements,
    *,
    layer: Annotated[int | None, Option(help="Score at this fitted block instead of the chosen one.")] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write the scores to a new CSV file, or as they come to a new .jsonl file."),
    ] = None,
    tokens: Annotated[
        bool, Option("--tokens", help="Colour each text by a concept probe's score for each token.")
    ] = False,
    turns: Annotated[
        list[str] | None,
        Option(metavar="ROLE", help="Which turns of a chat count: last, or a role. Repeat it for several roles."),
    ] = None,
    columns: o.StatementColumns,
    reader: o.Reader,
    base: o.StoredBase,
    batch_size: o.BatchSize = None,
    as_json: o.Json = False,
) -> None:
    """Print a probe's probability for each text.

    A truth probe gives P(true), and marks the statements that are unlike those it was validated on. A concept probe
    flags the texts that reach its threshold, and says how much it finds if they have labels. An answer probe gives
    the probability that each reply is right. With --out scores.jsonl, a JSON Lines file of any length is scored a part
    at a time.

    Example: hf-icv probe score truth claims.txt
    """
    streams = out is not None and out.suffix.lower() in _JSON_LINES
    if streams and as_json:
        raise BadParameter(f"--json would hold every score in memory, and {out} gets them all. Leave it out.")
    if out is not None:
        cli.lib.check_new_file(out)
    entries = reader.entries(file, columns, by_line=streams)
    first = next(entries)  # so that the wrong columns cost no wait for the model
    entries, source = chain([first], entries), cli.lib.Source(probe, revision=base.revision)
    loaded = cli.lib.load_probe(source)
    loaded.allow_other_model = base.allow_other_model
    counted = cli.lib.check_turns("last" if turns == ["last"] else turns or None)
    if (tokens or turns) and not isinstance(loaded, cli.lib.ConceptProbe):
        raise BadParameter(f"--tokens and --turns are for concept probes. This {loaded.noun} scores whole texts.")
    is_plain = isinstance(first.statement, str)
    if isinstance(loaded, cli.lib.AnswerProbe) and is_plain:
        raise ValueError(f"An answer probe scores replies, so {file} needs chats, or a question and an answer column.")
    if not isinstance(loaded, cli.lib.Probe | cli.lib.ConceptProbe | cli.lib.AnswerProbe) and not is_plain:
        raise ValueError(f"{file} has chats or questions, and this command gives a {loaded.noun} only plain texts.")
    loaded.fitted_layer(layer)
    if not loaded.validation.beats_chance:
        warn_of_quality("This probe did not beat chance when it was fitted. Do not trust its scores.")
    if isinstance(loaded, cli.lib.Probe) and loaded.stored.familiarity_limit is None:
        note(cli.lib.CANNOT_TELL)
    model, tokenizer = cli.lib.load_base(loaded.stored, source, base.model, base.device, base.dtype)
    loaded.runner(model)  # the wrong model is no fault of any one text
    scorer = partial(_scores, loaded, (model, tokenizer), layer, batch_size, counted, tokens)

    tally = _Tally()
    if out is not None and streams:
        _stream(scorer, entries, out, tally)
    else:
        every = list(entries)
        table = _table(scorer, every, "statement" if isinstance(loaded, cli.lib.Probe) else "text")
        report_scores(table, out, as_json)
        tally.add(table)
    tally.report(loaded.threshold if isinstance(loaded, cli.lib.ConceptProbe) and layer is None else None)
    if tally.first_error is not None:
        raise ValueError(
            f"{tally.errors} texts have no score, and an error in its place. The first is at {tally.first_error}"
        )


def _scores(
    probe: Any,
    base: tuple[Any, Any],
    layer: int | None,
    batch_size: int | None,
    turns: Any,
    tokens: bool,
    texts: list[Any],
) -> Columns:
    """The score comes first."""
    options: dict[str, Any] = {"layer": layer, "batch_size": batch_size}
    if isinstance(probe, cli.lib.ConceptProbe):
        prompts = o.as_prompts(texts)
        scores = probe.score(*base, prompts, turns=turns, **options).tolist()
        found: Columns = {"probability": scores}
        if layer is None:  # the threshold is the chosen block's
            found["flagged"] = list(map(probe.flags, scores))
        if tokens:
            found["tokens"] = [probe.score_tokens(*base, each, turns=turns, layer=layer) for each in prompts]
        return found
    if isinstance(probe, cli.lib.Probe) and probe.stored.familiarity_limit is not None:
        assessed = probe.assess(*base, texts, **options)
        return {"p_true": assessed.probability.tolist(), "unfamiliar": assessed.unfamiliar.tolist()}
    name = "p_true" if isinstance(probe, cli.lib.Probe) else "probability"
    return {name: probe.score(*base, texts, **options).tolist()}


def _table(scorer: Scorer, entries: "Sequence[cli.lib.Entry]", noun: str) -> Columns:
    texts, labels = [each.statement for each in entries], [each.label for each in entries]
    table: Columns = {noun: texts}
    if all(isinstance(each, tuple) for each in texts):
        table = dict(zip(("question", "answer"), zip(*texts, strict=True), strict=True))
    first, *marks = scorer(texts).items()
    return table | dict([first]) | ({} if set(labels) == {None} else {"label": labels}) | dict(marks)


class _Tally:
    """What is said at the end. Of the texts, it keeps only the score of each that has a label."""

    def __init__(self) -> None:
        self.count, self.unfamiliar, self.errors = 0, 0, 0
        self.first_error: str | None = None
        self.scores, self.labels = array("f"), array("f")

    def add(self, table: Columns) -> None:
        self.count += len(next(iter(table.values())))
        self.unfamiliar += sum(table.get("unfamiliar", ()))
        for probability, label in zip(table.get("probability", ()), table.get("label", ()), strict=False):
            self.scores.append(probability)
            self.labels.append(math.nan if label is None else label)

    def report(self, threshold: float | None) -> None:
        if self.unfamiliar:
            note(
                f"{self.unfamiliar} of {self.count} statements are unfamiliar to the probe, so their scores are held "
                "near 0.5."
            )
        if threshold is not None and 0 in self.labels and 1 in self.labels:
            note(cli.lib.Detection.of(cli.lib.tensor(self.scores), cli.lib.tensor(self.labels), threshold))


def _stream(scorer: Scorer, entries: "Iterator[cli.lib.Entry]", out: Path, tally: _Tally) -> None:
    """Whole lines are written as they come, so an interrupted run keeps what it has done."""
    with out.open("x", encoding="utf-8") as file, cli.lib.progress(desc="Scoring", unit="text") as bar:
        while part := list(islice(entries, _AT_ONCE)):
            with cli.lib.following_progress(lambda _: None):
                rows = list(_rows(scorer, part, tally))
            file.write("".join(f"{json.dumps(row)}\n" for row in rows))
            file.flush()
            bar.update(len(part))
    note(f"Wrote {tally.count} scores to {out}.")


def _rows(scorer: Scorer, entries: "Sequence[cli.lib.Entry]", tally: _Tally) -> Iterator[dict[str, Any]]:
    """A part that fails is halved, until only the text to blame is left."""
    error = next((each.error for each in entries if each.error is not None), None)
    if error is None:
        try:
            table = _table(scorer, entries, "text")
        except ValueError as failure:
            error = str(failure)
        else:
            tally.add(table)
            for entry, *cells in zip(entries, *table.values(), strict=True):
                yield {"place": entry.place} | dict(zip(table, cells, strict=True))
            return
    if len(entries) == 1:
        tally.errors, tally.first_error = tally.errors + 1, tally.first_error or f"{entries[0].place}: {error}"
        yield {"place": entries[0].place, "error": error}
    else:
        yield from _rows(scorer, entries[: len(entries) // 2], tally)
        yield from _rows(scorer, entries[len(entries) // 2 :], tally)
