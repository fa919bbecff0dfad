"""`Fit`: one attempt at an adapter, as its visitor sees it."""

import re
from dataclasses import dataclass, field

from hf_icv.text.sentences import sentences

CHECKING = "Checking that it keeps its answers"
_STAGES = {
    "Answering practice prompts": (0.0, 0.2),
    "Answering without the instruction": (0.0, 0.15),
    "Answering with the instruction": (0.15, 0.4),
    "Answering without it": (0.4, 0.45),
    "Writing code and data": (0.2, 0.3),
    "Rewriting the answers": (0.3, 0.5),
    "Reading activations": (0.0, 0.5),
    "Training the adapter": (0.5, 0.9),
    "Calibrating": (0.9, 0.9),
    CHECKING: (0.95, 0.95),
}
"""Roughly where in the whole fit each begins and ends. Each method has only some of them."""
_FOR_PROGRAMMERS = re.compile(r"\s--[a-z]|\b[a-z_]+=|in Python|as teacher")


@dataclass
class Fit:
    name: str
    stage: str = "Starting"
    share: float = 0.0
    """Of the whole fit, what is done. It never falls."""
    doubts: list[str] = field(default_factory=list)
    """The signs so far that it has not learnt what it should."""
    verdict: str = ""
    error: str | None = None
    cancelled: bool = False
    made: bool = False
    ended: bool = False

    def advance(self, line: str) -> None:
        """From a line of `following_progress`."""
        self.stage = line.partition(":")[0]
        start, end = _STAGES.get(self.stage, (0.0, 0.0))
        counted = re.search(r"(\d+) of (\d+)", line)
        done = int(counted[1]) / max(int(counted[2]), 1) if counted else 0
        self.share = max(self.share, start + done * (end - start))


def for_the_page(message: object) -> str:
    """A message of the library, without its advice about flags, keywords and teachers, which the page lacks."""
    first, *later = sentences(str(message).replace("The teacher", "The model"))
    return "".join([first, *(sentence for sentence in later if not _FOR_PROGRAMMERS.search(sentence))])
