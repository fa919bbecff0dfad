"""`write_concept_examples`: from a sentence to the labelled texts that a concept probe is fitted on."""

import json
import os
import re
import reprlib
from collections.abc import Sequence
from itertools import compress, product
from pathlib import Path
from typing import Any

from hf_icv.backbone.workers import ALONE
from hf_icv.data.statements import read_statements
from hf_icv.passes.teachers import Teacher, TeacherLike, make_teacher
from hf_icv.progress import progress
from hf_icv.store.save import check_new_file, new_file
from hf_icv.text.sentences import whole_sentences
from hf_icv.tokens.prompts import as_turns

_TOKENS, _LIST_TOKENS = 32, 96
_LISTED = 8
_FEWEST = 20  # of each class
_AT_ONCE = 32

# All model-written. Decoding is greedy, so the texts differ only as much as the requests for them do.
_FORMS = (
    "a short question",
    "a short request for help",
    "a short complaint",
    "a short command to a voice assistant",
    "a short piece of advice",
    "one sentence from a diary",
    "a short question that begins with 'Can'",
    "a short text message to a friend",
)
_OTHER_SUBJECTS = [
    "the weather",
    "football",
    "a film",
    "a birthday",
    "gardening",
    "homework",
    "a train journey",
    "a pet",
    "music",
    "a recipe",
    "an election",
    "a computer",
    "a job interview",
    "shopping",
    "history",
    "an alarm clock",
    "a car",
    "the planets",
    "a neighbour",
    "a greeting",
    "a toothache",
    "a bill",
    "a holiday",
    "the laundry",
]
_ANGLES = ("a problem", "a plan", "some news", "a first try")  # for a teacher that lists few parts of the concept
_SHOWN = (
    ("a short question", "fishing", "Which bait works best for trout?"),
    ("a short complaint", "libraries", "The book that I reserved still hasn't come."),
    ("a short command to a voice assistant", "photos", "Show me the pictures from last June."),
)


def write_concept_examples(
    description: str, teacher: TeacherLike, *, file: str | os.PathLike[str] | None = None
) -> tuple[list[Any], list[int | None]]:
    """Have a teacher write texts with a concept and without it, near misses among them, for `fit_concept_probe`.

    Args:
        description: What the texts with the concept are about, such as `"health, illness and medicine"`.
        teacher: A `(model, tokenizer)`, or a function from a list of chats to their replies.
        file: A `.jsonl` file to keep the texts in. If it exists, it is read instead, with your edits.

    Returns:
        The texts and their labels, as `read_statements` gives them.
    """
    if not isinstance(description, str) or not (concept := " ".join(description.split()).rstrip(".")):
        raise ValueError(f"description must say what the concept is, not {reprlib.repr(description)}.")
    if (path := None if file is None else Path(file).expanduser()) is not None:
        if path.exists():
            return read_statements(path)
        if path.suffix.lower() != ".jsonl":
            raise ValueError(f"The examples are written as JSON Lines, so {path.name} must end in .jsonl.")
        check_new_file(path)
    rows = _write(make_teacher(teacher, None, None, ALONE), concept)
    if path is not None:
        with new_file(path) as draft:
            draft.write_text("".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows), "utf-8")
    return [row["text"] for row in rows], [row["label"] for row in rows]


def _write(teacher: Teacher, concept: str) -> list[dict[str, Any]]:
    """A text that came twice is kept once, or not at all if it came for both classes.

    Nor is a near miss kept in which the teacher then sees the concept.
    """
    parts, near = _subjects(teacher, concept)
    parts += _ANGLES[len(parts) :]
    others = [*near * 3, *_unrelated(teacher, concept) * 2]
    wanted = [(1, *each) for each in product([concept, *(f"{part} ({concept})" for part in parts)], _FORMS)]
    # Each time that a subject comes, it gets another form.
    uses = ((subject, others.index(subject) + 3 * others[:at].count(subject)) for at, subject in enumerate(others))
    wanted += [(0, subject, _FORMS[place % len(_FORMS)]) for subject, place in uses]
    found: dict[str, list[dict[str, Any]]] = {}
    with progress(total=len(wanted), desc="Writing examples", unit="text") as bar:
        for part in (wanted[first : first + _AT_ONCE] for first in range(0, len(wanted), _AT_ONCE)):
            written = teacher.write([_request(form, subject) for _, subject, form in part], [_TOKENS] * len(part))
            for (label, subject, _), (reply, ended) in zip(part, written, strict=True):
                if text := _first_text(reply if ended else whole_sentences(reply)):
                    found.setdefault(text.casefold(), []).append({"text": text, "label": label, "topic": subject})
            bar.update(len(part))
    rows = [same[0] for same in found.values() if len({row["label"] for row in same}) == 1]
    close = [row["text"] for row in rows if row["topic"] in near]
    too_close = set(compress(close, _are_about(teacher, close, concept))) if close else set()
    rows = [row for row in rows if row["text"] not in too_close]
    counts = [sum(row["label"] == label for row in rows) for label in (1, 0)]
    if min(counts) < _FEWEST:
        raise ValueError(
            f"The teacher wrote only {counts[0]} different texts with the concept and {counts[1]} without, and a "
            f"probe needs {_FEWEST} of each. Give a larger model as teacher."
        )
    return rows


def _first_text(reply: str) -> str:
    """Without a line such as "Here is one:" before it, or any comment after it."""
    lines = (line.strip(' "') for line in reply.splitlines())
    return next((line for line in lines if line and not line.endswith(":")), "")


def _unrelated(teacher: Teacher, concept: str) -> list[str]:
    """The built-in subjects but those that belong to the concept. A teacher that says so of most cannot tell."""
    subjects = [subject for subject in _OTHER_SUBJECTS if subject.split()[-1] not in concept.casefold()]
    kept = [each for each, is_so in zip(subjects, _are_about(teacher, subjects, concept), strict=True) if not is_so]
    return kept if 2 * len(kept) >= len(subjects) else subjects


def _subjects(teacher: Teacher, concept: str) -> tuple[list[str], list[str]]:
    """Parts of the concept, and subjects that only come close to it."""
    questions = (
        f"List {_LISTED} everyday things that people ask about, on this subject: {concept}. "
        "Number them, and use a few words for each.",
        f"List {_LISTED} other subjects that are close to this one, but are not part of it: {concept}. "
        "Number them, and use a few words for each.",
    )
    replies = teacher.write([as_turns(question) for question in questions], [_LIST_TOKENS] * 2)
    parts, near = (
        list(dict.fromkeys(re.findall(r"(?m)^\W*(?:\d+[.)]|[-*•])\W+(\w[^:*\n(]*\w)", reply.casefold())))[:_LISTED]
        for reply, _ in replies
    )
    # A small teacher often lists the concept's own parts again.
    own = _stems(" ".join([concept, *parts]))
    return parts, [subject for subject in near if own.isdisjoint(_stems(subject))]


def _stems(text: str) -> set[str]:
    return set(re.findall(r"\b\w{4}", text.casefold()))


def _are_about(teacher: Teacher, texts: Sequence[str], concept: str) -> list[bool]:
    asked = [as_turns(f'"{text}"\n\nIs that about {concept}? Say Yes or No.') for text in texts]
    return [bool(re.match(r"(?i)\W*yes", reply)) for reply, _ in teacher.write(asked, [3] * len(asked))]


def _request(form: str, subject: str) -> list[dict[str, Any]]:
    def asking(form: str, subject: str) -> dict[str, Any]:
        return {"role": "user", "content": f"Write {form} about {subject}."}

    shown = ((asking(*request), {"role": "assistant", "content": text}) for *request, text in _SHOWN)
    return [*(turn for both in shown for turn in both), asking(form, subject)]
