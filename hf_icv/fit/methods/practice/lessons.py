"""The practice replies, and the file that keeps them from one fit to the next."""

import json
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import numpy as np
from pydantic import AfterValidator

from hf_icv.backbone.workers import ALONE, Workers
from hf_icv.data.record_files import read_records, write_records
from hf_icv.fit.prompts import Kind
from hf_icv.progress import progress
from hf_icv.records import Record, optional
from hf_icv.tokens.prompts import Messages, as_turns, is_messages

PracticeFile: TypeAlias = str | os.PathLike[str]

_SAVED_EVERY = 80  # lessons in each process. Fewer would make the teacher's batches small, and so slow.


def _checked_prompt(prompt: Any) -> Any:
    if not (is_messages(prompt) or (isinstance(prompt, str) and prompt.strip())):
        raise ValueError("it must be a text, or a list of messages with a role and content")
    return prompt


class Lesson(Record):
    """A prompt, and the reply to it that the adapter learns to write. It is one line of a practice file."""

    prompt: Annotated[Any, AfterValidator(_checked_prompt)]
    kind: Kind = "short"
    strength: Literal[1, -1] = optional(1)
    """The end of the dial that the reply is for."""
    answer: str | None = optional()
    """The reply without the style."""
    reply: str | None = optional()
    """`None` until it is written. An empty one is not practised."""
    ends: bool = True
    """Whether the turn ends there, and was not cut off."""
    dropped: tuple[str, ...] = optional(())
    """The teacher's rewrites that failed the checks."""
    style: str | None = optional()
    """A digest of the pairs or the instruction that it was written for."""

    @property
    def turns(self) -> Messages:
        return as_turns(self.prompt)


class Exercise(NamedTuple):
    """What a lesson is before anything is written."""

    kind: Kind
    turns: Messages
    strength: Literal[1, -1] = 1


class Notebook:
    """The lessons of one fit: those in the `file`, and a blank one for each of the `prompts` that it lacks."""

    def __init__(
        self,
        prompts: Iterable[Exercise],
        style: str = "",
        file: PracticeFile | None = None,
        workers: Workers = ALONE,
    ) -> None:
        self.path, self.workers = None if file is None else Path(file).expanduser(), workers
        self.lessons = workers.once(lambda: _read(self.path, style) if self.path else [])
        self.had_replies = any(lesson.reply for lesson in self.lessons)
        known = {(key_of(lesson.turns), lesson.strength) for lesson in self.lessons}
        self.lessons += [
            Lesson(prompt=_plainest(turns), kind=kind, strength=strength, style=style)
            for kind, turns, strength in prompts
            if (key_of(turns), strength) not in known
        ]
        self._save()  # so that a file that cannot be written is found before the teacher's work

    def fill(
        self, lacks: Callable[[Lesson], bool], write: Callable[[list[Lesson]], list[Lesson]], what: str | None
    ) -> None:
        """Replace each lesson that `lacks` something by what `write` makes of it. `what` names the progress bar."""
        places = [place for place, each in enumerate(self.lessons) if lacks(each)]
        if not places:
            return
        # Of one size, since a teacher's habits are judged by the batch, and a few replies would mislead.
        count = math.ceil(len(places) / (_SAVED_EVERY * self.workers.count))
        with progress(total=len(places), desc=what, unit="reply") as bar:
            for batch in (part.tolist() for part in np.array_split(places, count)):
                for place, lesson in zip(batch, write([self.lessons[place] for place in batch]), strict=True):
                    self.lessons[place] = lesson
                self._save()
                bar.update(len(batch))

    def _save(self) -> None:
        if (path := self.path) is not None:
            self.workers.once(lambda: write_records(path, self.lessons))


def key_of(turns: Messages) -> str:
    return json.dumps(turns, sort_keys=True, default=repr)


def _plainest(turns: Messages) -> Any:
    """A lone question as a text, which is easier to read."""
    question = turns[0].get("content")
    return question if isinstance(question, str) and list(turns) == as_turns(question) else list(map(dict, turns))


def _read(path: Path, style: str) -> list[Lesson]:
    lessons = []
    for place, lesson in read_records(path, Lesson, "practice file"):
        if lesson.style not in (None, style):
            raise ValueError(
                f"{place}, was written for other pairs or another instruction, so it would teach that "
                'style. Name a new practice file, or remove the "style" of each line that still holds.'
            )
        lessons.append(lesson)
    return lessons
