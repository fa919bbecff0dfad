"""Have a teacher negate and paraphrase statements, check what it writes, and keep that in a file."""

import os
import reprlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from hf_icv.backbone.workers import Workers
from hf_icv.data.record_files import read_records, write_records
from hf_icv.maths.vincs import is_missing
from hf_icv.passes.teachers import Teacher
from hf_icv.progress import progress
from hf_icv.records import Record, optional
from hf_icv.text.negations import affirmed, is_negated, is_negation, is_paraphrase

_AT_ONCE = 64
_HOPELESS = 0.2  # With a smaller share of usable negations in a whole batch, the rest are not waited for.

# All model-written. Some are false, or the teacher would learn to correct what it is given.
_NEGATE = (
    "Negate this sentence, and change nothing else: ",
    (
        ("The Danube flows through Vienna.", "The Danube does not flow through Vienna."),
        ("Tennis is played on ice.", "Tennis is not played on ice."),
        ("Owls have four wings.", "Owls do not have four wings."),
        ("Ada Lovelace worked in the U.A.E.", "Ada Lovelace did not work in the U.A.E."),
        ("The German word 'rot' means 'green'.", "The German word 'rot' does not mean 'green'."),
    ),
)
_REWORD = (
    "Put the words of this made-up sentence in another order, and keep them all: ",
    (
        ("The Danube flows through Lima.", "Lima is where the Danube flows through."),
        ("Tennis is played on ice.", "It is on ice that tennis is played."),
        ("The owl is a reptile.", "The owl is a kind of reptile."),
        ("Ada Lovelace has the nickname Bo.", "Bo is the nickname that Ada Lovelace has."),
        ("The colour of coal is pink.", "Pink is the colour that coal has."),
    ),
)


class Wordings(Record):
    """A statement and its negation, and both in other words. It is one line of a negations file."""

    statement: str
    negation: str | None = None
    """Without one, the statement is left out of the fit."""
    paraphrase: str | None = optional()
    negated_paraphrase: str | None = optional()
    dropped: tuple[str, ...] = optional(())
    """What the teacher wrote that failed the checks."""


class PoorTeacher(ValueError):
    """Too few of the teacher's negations can be used."""


def check_negations(statements: Sequence[Any], negations: Iterable[Any] | None) -> list[Wordings]:
    """Each statement with the negation that the user gave, if any."""
    if not all(isinstance(each, str) for each in statements):
        raise ValueError("A cluster has its own contrast, so it takes no negations and no teacher.")
    given = [None] * len(statements) if negations is None else list(negations)
    if isinstance(negations, str) or len(given) != len(statements):
        raise ValueError(f"negations must have a text or None for each of the {len(statements)} statements.")
    for index, each in enumerate(given):
        if not isinstance(each, str) and not is_missing(each):
            raise ValueError(f"negations[{index}] is {reprlib.repr(each)}. It must be a text, or None.")
    texts = (each.strip() or None if isinstance(each, str) else None for each in given)
    return [Wordings(statement=text.strip(), negation=own) for text, own in zip(statements, texts, strict=True)]


def write_wordings(
    given: Sequence[Wordings],
    teacher: Teacher | None,
    file: str | os.PathLike[str] | None,
    workers: Workers,
    *,
    paraphrases: bool = True,
) -> list[Wordings]:
    """With what they lack. What the `file` has is not written again, and it may leave a statement out."""
    path = None if file is None else Path(file).expanduser()
    kept = workers.once(lambda: [each for _, each in read_records(path, Wordings, "negations file")] if path else [])
    known = {each.statement.strip(): each for each in kept}

    def save() -> None:
        if path is not None:
            workers.once(lambda: write_records(path, known.values()))

    lacking = list({each.statement: each for each in given if each.statement not in known}.values())
    if teacher is None and (bare := next((each for each in lacking if not each.negation), None)):
        raise ValueError(
            f"{bare.statement[:80]!r} has no negation, and only a chat model can write one. Give it, or a teacher."
        )
    if lacking:
        save()  # so that a file that cannot be written is found before the teacher's work
    with progress(total=len(lacking), desc="Writing negations" if lacking else None, unit="statement") as bar:
        for first in range(0, len(lacking), _AT_ONCE):
            batch = lacking[first : first + _AT_ONCE]
            if teacher is not None:
                batch = _negate(teacher, batch)
                _check_usable(batch if first == 0 else ())
                batch = _paraphrase(teacher, batch) if paraphrases else batch
            known |= {each.statement: each for each in batch}
            save()
            bar.update(len(batch))
    rows = ((known[each.statement], each.negation) for each in given)
    return [kept if kept.negation == "" else kept.having(negation=negation or kept.negation) for kept, negation in rows]


def _check_usable(batch: Sequence[Wordings]) -> None:
    failed = [each for each in batch if not each.negation]
    if len(batch) >= _AT_ONCE / 2 and len(failed) > (1 - _HOPELESS) * len(batch):
        raise PoorTeacher(
            f"The teacher failed to negate {len(failed)} of the first {len(batch)} statements. For "
            f"{failed[0].statement[:80]!r} it wrote {failed[0].dropped[0][:80]!r}."
        )


def _negate(teacher: Teacher, batch: Sequence[Wordings]) -> list[Wordings]:
    rows = [
        each.having(negation=plain) if not each.negation and is_negation(each.statement, plain) else each
        for each, plain in ((each, affirmed(each.statement)) for each in batch)
    ]
    return _fill(
        teacher, rows, "negation", lambda each: None if each.negation else each.statement, _NEGATE, is_negation
    )


def _paraphrase(teacher: Teacher, batch: Sequence[Wordings]) -> list[Wordings]:
    """It is the affirmed one that is reworded, which a small teacher does better."""
    swapped = [bool(each.negation) and is_negated(each.statement) for each in batch]
    rows = [_swap(each) if swap else each for each, swap in zip(batch, swapped, strict=True)]
    rows = _fill(teacher, rows, "paraphrase", lambda each: each.negation and each.statement, _REWORD, is_paraphrase)
    rows = _fill(teacher, rows, "negated_paraphrase", lambda each: each.paraphrase, _NEGATE, is_negation)
    rows = [each if each.negated_paraphrase else each.having(paraphrase=None) for each in rows]
    return [_swap(each) if swap else each for each, swap in zip(rows, swapped, strict=True)]


def _swap(each: Wordings) -> Wordings:
    names = ("statement", "negation", "paraphrase", "negated_paraphrase")
    return each.having(**{name: getattr(each, names[at ^ 1]) for at, name in enumerate(names)})


def _fill(
    teacher: Teacher,
    batch: Sequence[Wordings],
    field: str,
    source: Callable[[Wordings], str | None],
    task: tuple[str, Sequence[tuple[str, str]]],
    is_sound: Callable[[str, str], bool],
) -> list[Wordings]:
    """Write the `field` of each row that has a `source` for it."""
    rows, texts = list(batch), {at: text for at, each in enumerate(batch) if (text := source(each))}
    chats = [_request(text, *task) for text in texts.values()]
    replies = teacher.write(chats, [len(text.encode()) // 2 + 12 for text in texts.values()]) if texts else []
    for (at, text), (reply, _) in zip(texts.items(), replies, strict=True):
        line = reply.partition("\n")[0].strip()
        update = {field: line} if is_sound(text, line) else {"dropped": (*rows[at].dropped, line)}
        rows[at] = rows[at].having(**update)
    return rows


def _request(text: str, task: str, shown: Sequence[tuple[str, str]]) -> list[dict[str, Any]]:
    turns = [said for before, after in shown for said in (task + before, after)] + [task + text]
    return [{"role": "assistant" if at % 2 else "user", "content": said} for at, said in enumerate(turns)]
