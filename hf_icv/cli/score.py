"""`hf-icv probe score`"""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from hf_icv.cli import options as o


def score(
    probe: Annotated[str, Argument(metavar="ID", help="The probe: a folder or a Hub id.")],
    file: o.StatementFile,
    *,
    layer: Annotated[int | None, Option(help="Score at this fitted block instead of the chosen one.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write the scores to a new CSV file.")] = None,
    tokens: Annotated[
        bool, Option("--tokens", help="Colour each text by a concept probe's score for each token.")
    ] = False,
    turns: Annotated[
        list[str] | None,
        Option(metavar="ROLE", help="Which turns of a chat count: last, or a role. Repeat it for several roles."),
    ] = None,
    text: o.TextColumn = None,
    label: o.LabelColumn = None,
    question: o.QuestionColumn = None,
    no_header: o.NoHeader = False,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    sheet: o.Sheet = None,
    split: o.Split = "train",
    subset: o.Subset = None,
    model: o.OtherModel = None,
    allow_other_model: o.AllowOtherModel = False,
    device: o.Device = "auto",
    dtype: o.Dtype = "auto",
    revision: o.Revision = None,
    batch_size: o.BatchSize = None,
    as_json: o.Json = False,
) -> None:
    """Print P(true) for each statement and whether it is unfamiliar, or a concept's probability for each text.

    Example: hf-icv probe score truth claims.txt
    """
    from hf_icv.cli.inputs import Reader, as_texts
    from hf_icv.cli.output import note
    from hf_icv.probes.base import load_probe
    from hf_icv.probes.concept.probe import ConceptProbe
    from hf_icv.probes.concept.turns import check_turns
    from hf_icv.probes.truth.probe import CANNOT_TELL, Probe
    from hf_icv.quality import warn_of_quality
    from hf_icv.store.fetch import Source
    from hf_icv.store.loading import load_base
    from hf_icv.store.save import check_new_file

    if out is not None:
        check_new_file(out)
    texts, labels = Reader(no_header, encoding, delimiter, sheet, split, subset).statements(file, text, label, question)
    source = Source(probe, revision=revision)
    loaded = load_probe(source)
    loaded.allow_other_model, counted = allow_other_model, check_turns("last" if turns == ["last"] else turns or None)
    if (tokens or turns) and not isinstance(loaded, ConceptProbe):
        raise BadParameter("--tokens and --turns are for concept probes. A truth probe scores whole statements.")
    if not loaded.validation.beats_chance:
        warn_of_quality("This probe did not beat chance when it was fitted. Do not trust its scores.")
    base, tokenizer = load_base(loaded.stored, source, model, device, dtype)

    table: dict[str, Any] = {"text" if isinstance(loaded, ConceptProbe) else "statement": texts}
    if all(isinstance(each, tuple) for each in texts):
        table = dict(zip(("question", "answer"), zip(*texts, strict=True), strict=True))
    options: dict[str, Any] = {"layer": layer, "batch_size": batch_size}
    last: dict[str, Any] = {}
    if isinstance(loaded, ConceptProbe):
        table["probability"] = loaded.score(base, tokenizer, as_texts(texts), turns=counted, **options).tolist()
        if layer is None:  # the threshold is the chosen block's
            last["flagged"] = [probability >= loaded.threshold for probability in table["probability"]]
        if tokens:
            last["tokens"] = [
                loaded.score_tokens(base, tokenizer, each, turns=counted, layer=layer) for each in as_texts(texts)
            ]
    elif not isinstance(loaded, Probe) or loaded.stored.familiarity_limit is None:
        note(CANNOT_TELL)
        table["p_true"] = loaded.score(base, tokenizer, texts, **options).tolist()
    else:
        found = loaded.assess(base, tokenizer, texts, **options)
        table["p_true"], last["unfamiliar"] = found.probability.tolist(), found.unfamiliar.tolist()
        if count := sum(last["unfamiliar"]):
            note(f"{count} of {len(texts)} statements are unfamiliar to the probe, so their scores are held near 0.5.")
    if set(labels) != {None}:
        table["label"] = labels
    _report(table | last, out, as_json)


def _report(table: dict[str, Any], out: Path | None, as_json: bool) -> None:
    """`table` holds each column under its name."""
    columns = [name for name in table if name != "tokens"]
    rows = list(zip(*(table[name] for name in columns), strict=True))

    from hf_icv.cli.output import note, show_json, show_scores, show_table, write_csv

    if out is not None:
        write_csv(out, columns, ([_cell(cell) if isinstance(cell, list) else cell for cell in row] for row in rows))
        note(f"Wrote {len(rows)} scores to {out}.")
    if as_json:
        show_json([dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)])
    elif "tokens" in table:
        for probability, scores in zip(table["probability"], table["tokens"], strict=True):
            show_scores(_cell(probability), scores)
    elif out is None:
        show_table(columns, (list(map(_cell, row)) for row in rows))


def _cell(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return "yes" if value else ""
    if isinstance(value, list):  # a chat
        return json.dumps(value, ensure_ascii=False)
    return f"{value:.3f}" if isinstance(value, float) else str(value)
