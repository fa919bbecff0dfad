"""What `hf-icv inspect` shows of a file."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from hf_icv.backbone.core import Model
from hf_icv.backbone.layout import find_layout
from hf_icv.cli.output import show, show_table
from hf_icv.data.table import Reading
from hf_icv.fit.examples import LEAD_IN, encode_after_lead_in, reads_first_position
from hf_icv.passes.capture import Read
from hf_icv.probes.concept.turns import read_text
from hf_icv.probes.truth.direct import Direct
from hf_icv.probes.truth.statements import check_statements
from hf_icv.probes.truth.templates import CHAT_QUESTION, PLAIN_QUESTION
from hf_icv.runtime.settings import Tokens
from hf_icv.tokens.chat import has_chat_template
from hf_icv.tokens.encoding import Reply
from hf_icv.tokens.tokenizing import Tokenizer

_MOST_COLUMNS = 30
_MOST_CHARACTERS = 400


def describe(ways: Mapping[str, Callable[[], Reading]], rows: int) -> dict[str, Any]:
    """`ways` read the file as pairs, as statements, or both."""
    kind, reading = _best_reading(ways)
    labels = {"true": 1, "false": 0, "unlabelled": None} if kind == "statements" else {}
    return {
        "kind": kind,
        "count": len(reading.items),
        "labels": {word: reading.labels.count(label) for word, label in labels.items()},
        "header": not reading.table.unnamed,
        "columns": [{"name": column, "role": reading.roles.get(at)} for at, column in enumerate(reading.table.columns)],
        "rows": [_row(kind, reading, at) for at in range(min(rows, len(reading.items)))],
    }


def _best_reading(ways: Mapping[str, Callable[[], Reading]]) -> tuple[str, Reading]:
    """Statements if they have labels, and else pairs before statements."""
    readings, errors = [], []
    for kind, read in ways.items():
        try:
            readings.append((kind, read()))
        except ValueError as error:
            errors.append(str(error))
    if not readings:
        raise ValueError(errors[0] if len(set(errors)) == 1 else "As pairs: {}\nAs statements: {}".format(*errors))
    return max(readings, key=lambda found: 1 in found[1].labels)


def _row(kind: str, reading: Reading, at: int) -> dict[str, Any]:
    item, place = reading.items[at], {"place": reading.table.rows[at].place}
    if kind == "pairs":
        return place | dict(zip(("prompt", "source", "target")[-len(item) :], item, strict=True))
    texts = dict(zip(("question", "answer"), item, strict=True)) if isinstance(item, tuple) else {"statement": item}
    return place | texts | {"label": reading.labels[at]}


def first_tokens(
    found: Mapping[str, Any], model: Model, tokenizer: Tokenizer, read: Read, steered: Tokens
) -> dict[str, list[dict[str, Any]]]:
    """The first row's tokens, as a fit with the default method sees them."""
    row, layout = found["rows"][0], find_layout(model, None)

    def listed(ids: tuple[int, ...], reads: Sequence[int], steers: range) -> list[dict[str, Any]]:
        pieces = (tokenizer.decode([token]) for token in ids)
        return [{"token": piece, "read": at in reads, "steered": at in steers} for at, piece in enumerate(pieces)]

    if isinstance(chat := row.get("statement"), list):
        return {"chat": listed(*read_text(tokenizer, chat), range(0))}
    if found["kind"] == "statements":
        chats, statement = has_chat_template(tokenizer), row.get("statement") or (row["question"], row["answer"])
        question = CHAT_QUESTION if chats else PLAIN_QUESTION
        (texts,) = Direct((question,), chats).encode(tokenizer, check_statements([statement]), layout)
        last = [range(len(text.ids) - 1, len(text.ids)) for text in texts]
        return {f"reading {at + 1}": listed(text.ids, last[at], range(0)) for at, text in enumerate(texts)}

    def encode(side: str, lead_in: str | None) -> Reply:
        return encode_after_lead_in(tokenizer, layout.task, [(row.get("prompt"), row[side])], lead_in)[0]

    sides, names = {}, ("source", "target")
    leads_in = read == "mean" or reads_first_position((encode(side, None) for side in names), read)
    for side in names:
        reply = encode(side, LEAD_IN if leads_in else None)
        ids, start, end = reply.closed.ids, reply.text.start, len(reply.text.ids)
        # The prompt's last token writes the first new one, so it counts as generated.
        first_steered = 0 if steered == "all" else max(start - 1, 0)
        sides[side] = listed(ids, range(start if read == "mean" else end - 1, end), range(first_steered, len(ids)))
    return sides


def show_file(found: Mapping[str, Any]) -> None:
    labels = "".join(f", {count} {word}" for word, count in found["labels"].items())
    show(f"{found['count']} {found['kind']}{labels}. The file has {'a' if found['header'] else 'no'} header.")
    columns = sorted(enumerate(found["columns"], start=1), key=lambda each: each[1]["role"] is None)[:_MOST_COLUMNS]
    show_table(
        ("Column", "Name", "Read as"), [(at, each["name"], each["role"] or "not used") for at, each in sorted(columns)]
    )
    names = list(max(found["rows"], key=len))
    show_table(
        [name.capitalize() for name in names],
        [[_cell(row.get(name)) for name in names] for row in found["rows"]],
        lines=True,
    )
    if "tokens" in found:
        show("The first row's tokens, with │ between them:")
        show_table(("Text", "Tokens", "They are"), _runs(found["tokens"]), lines=True)


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(f"{who}: {_cell(said)}" for turn in value for who, said in _lines(turn))
    text = "" if value is None else str(value)
    return text[:_MOST_CHARACTERS] + "…" * (len(text) > _MOST_CHARACTERS)


def _lines(turn: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """All that a message holds, each under a heading."""
    if "tools" in turn:
        yield "tools", ", ".join(tool["function"]["name"] for tool in turn["tools"])
    if "reasoning_content" in turn:
        yield f"{turn['role']} thinks", turn["reasoning_content"]
    if turn["content"] or "tool_calls" not in turn:
        yield turn["role"], turn["content"]
    for call in turn.get("tool_calls", ()):
        name, given = call["function"]["name"], call["function"]["arguments"]
        yield "assistant calls", f"{name}({given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)})"


def _runs(texts: Mapping[str, list[dict[str, Any]]]) -> Iterator[tuple[str, str, str]]:
    for name, tokens in texts.items():
        for treatment, run in groupby(tokens, lambda token: [word for word in ("read", "steered") if token[word]]):
            yield (
                name,
                "│".join(token["token"].replace("\n", "\\n") for token in run),
                " and ".join(treatment) or "context",
            )
