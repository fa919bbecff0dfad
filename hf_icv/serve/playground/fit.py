"""`Fit`: one attempt at an adapter, as its visitor sees it."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from hf_icv.evaluation.preview import Sight, verdict
from hf_icv.text.repeats import loops
from hf_icv.text.sentences import sentences

CHECKING = "Trying it out"
_TRAINING = "Training the adapter"
_STAGES = {
    "Answering practice prompts": 0.15,
    "Answering without the instruction": 0.07,
    "Answering with the instruction": 0.22,
    "Answering without it": 0.05,
    "Writing code and data": 0.15,
    "Rewriting the answers": 0.2,
    "Reading activations": 0.5,
}
"""Roughly what share of the whole fit each takes. Each method has only some of them."""
_TRAINING_STEP, _BEFORE_CHECKING = 0.012, 0.95
_FOR_PROGRAMMERS = re.compile(r"\s--[a-z]|\b[a-z_]+=|target_kl|in Python|as teacher")
_ON_THE_PAGE = {
    "The teacher": "The model",
    "the source is": "the plain reply is",
    "the target is": "the wanted reply is",
}


@dataclass
class Fit:
    name: str
    stage: str = "Starting"
    share: float = 0.0
    """Of the whole fit, what is done. It never falls."""
    doubts: list[str] = field(default_factory=list)
    """The signs so far that it has not learnt what it should."""
    sights: Sequence[Sight] = ()
    verdict: str = ""
    error: str | None = None
    cancelled: bool = False
    made: bool = False
    ended: bool = False
    seen: bool = False
    """Whether a page has shown how it ended."""
    began: float = field(default_factory=time.monotonic)
    _stage_began: float = 0.0

    def advance(self, line: str) -> None:
        """From a line of `following_progress`."""
        self.stage = line.partition(":")[0]
        if self.stage == CHECKING:
            self.share = _BEFORE_CHECKING
        elif counted := re.search(r"(\d+) of (\d+)", line):
            done, total = map(int, counted.groups())
            self._stage_began = self._stage_began if done else self.share
            whole = _TRAINING_STEP * total if self.stage == _TRAINING else _STAGES.get(self.stage, 0.0)
            self.share = min(max(self.share, self._stage_began + whole * done / (total or 1)), _BEFORE_CHECKING)

    def judge(self, sights: Sequence[Sight]) -> None:
        """These can show that an adapter does nothing, or does harm. Only its maker can say that it has the style."""
        self.sights, count = sights, len(sights)
        if (same := sum(sight.steered == sight.unsteered for sight in sights)) > count / 2:
            self.doubts.append(f"It left {same} of {count} test replies as they were.")
        if (looped := sum(loops(s.steered.split()) and not loops(s.unsteered.split()) for s in sights)) > count / 2:
            self.doubts.append(f"It made {looped} of {count} test replies repeat themselves.")
        if kept := [sight.kept for sight in sights if sight.kept is not None]:
            said = for_the_page(verdict(sights)) + " Try a strength under 1." * (not all(kept))
            if sum(kept) > len(kept) / 2:
                self.verdict = said
            else:
                self.doubts.append(said)


def for_the_page(message: object) -> str:
    """A message of the library, without its advice about flags, keywords and teachers, which the page lacks."""
    first, *later = sentences(re.sub("|".join(_ON_THE_PAGE), lambda term: _ON_THE_PAGE[term[0]], str(message)))
    return "".join([first, *(sentence for sentence in later if not _FOR_PROGRAMMERS.search(sentence))]).strip()
