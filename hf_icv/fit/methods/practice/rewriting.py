"""Have a teacher rewrite answers as some pairs do, a passage at a time, and keep the rewrites that are like them."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from hf_icv.fit.calibration import spaced
from hf_icv.fit.examples import Demonstration
from hf_icv.fit.methods.practice.lessons import Lesson
from hf_icv.passes.teachers import Teacher, Written
from hf_icv.text.passages import Joinery, Passage, passages, with_code_of
from hf_icv.text.rewrites import LEAST_STYLE, borrowed_share, keeps_answer, style_scores
from hf_icv.text.sentences import opening
from hf_icv.tokens.prompts import question_of

SHOTS = 6

_REWRITE_TOKENS = 80
_SHOT_CHARACTERS = 400
_LEAST_BORROWED = 0.7  # times the least that a user's own target borrows from its source
_TRUSTED = 0.8  # a check on rewrites counts if this share of the user's own pairs pass it
_SHORTER = 0.7  # targets under this share of their sources' length show that ending early is the style
# Small models refuse easy requests now and then. One such reply is enough to teach an adapter the habit.
_REFUSAL = re.compile(
    r"(?i)\bas an? (?:[\w-]+ )?(?:AI|language model)\b|\bI (?:don't|do not) have (?:the ability|access)"
)


def shortens(pairs: Sequence[Demonstration]) -> bool:
    return sum(len(pair.target) for pair in pairs) < _SHORTER * sum(len(pair.source) for pair in pairs)


class Rewriter:
    """A small model rewrites a sentence or two well, but cuts a long reply short or drops the style half way."""

    def __init__(self, teacher: Teacher, pairs: Sequence[Demonstration]) -> None:
        self.teacher, self.pairs, self.shortens = teacher, list(spaced(pairs, 64)), shortens(pairs)
        self.adds_lines = any(pair.target.count("\n") > pair.source.count("\n") for pair in self.pairs)
        self.joinery = Joinery.of([(pair.source, pair.target) for pair in self.pairs])

    def rewrite(self, lessons: list[Lesson]) -> list[Lesson]:
        """The lessons, with a reply made from each one's answer."""
        parts = [self._passages(lesson.answer or "") for lesson in lessons]
        asked = {
            part.text: question_of(lesson.prompt)
            for lesson, own in zip(lessons, parts, strict=True)
            for part in own
            if part.is_prose
        }
        shots = self._shots(max(asked, key=len, default=""))
        requests = [[*shots, _request(text)] for text in asked]
        written = [Written("", False)] * len(asked)
        if shots and asked:
            written = self.teacher.write(requests, [_REWRITE_TOKENS] * len(requests))
        rewrites = {text: self._tidied(text, rewrite) for text, rewrite in zip(asked, written, strict=True)}
        passed = self._like_the_pairs([Demonstration(asked[text], text, rewrites[text].text) for text in asked])
        good = {text for text, ok in zip(asked, passed, strict=True) if ok}
        return [self._join(lesson, own, rewrites, good) for lesson, own in zip(lessons, parts, strict=True)]

    def _passages(self, answer: str) -> list[Passage]:
        """Each once, so that a loop is not practised, and none of a refusal."""
        if _REFUSAL.search(answer):
            return []
        if self.shortens and answer:
            return [Passage("", answer, True)]
        first: dict[str, Passage] = {}
        for part in passages(answer):
            first.setdefault(part.text, part)
        return list(first.values())

    def _tidied(self, source: str, rewrite: Written) -> Written:
        """Given a heading or a line that leads to a list, a teacher tends to go on and write what follows."""
        lines = source.count("\n") + 1
        if not self.adds_lines and rewrite.text.count("\n") >= lines:
            rewrite = Written("\n".join(rewrite.text.split("\n")[:lines]).strip(), True)
        return Written(with_code_of(source, rewrite.text), rewrite.ended)

    def _join(self, lesson: Lesson, parts: list[Passage], rewrites: Mapping[str, Written], good: set[str]) -> Lesson:
        """A passage that failed is left out, and the reply stops at one whose rewrite was cut off."""
        kept, dropped, ends = [], [], lesson.ends or self.shortens
        for part in parts:
            text, ended = rewrites[part.text] if part.is_prose else (part.text, True)
            if part.is_prose and part.text not in good:
                dropped += [text] if text else []
                continue
            kept.append((part, text))
            if not ended:
                ends = False
                break
        ends = ends and bool(kept) and kept[-1][0] == parts[-1]
        if lesson.kind == "short" and kept and kept[0][0] != parts[0]:  # which holds the answer
            kept = []
        # With no reply, `ends` is still the answer's, for when it is rewritten again.
        ends = ends if kept else lesson.ends
        return lesson.having(reply=self.joinery.join(kept, ends), ends=ends, dropped=tuple(dropped))

    def _shots(self, longest: str) -> list[dict[str, str]]:
        """Turns in which the pairs are rewritten, as many as leave room to rewrite the `longest` passage."""
        turns = []
        for pair in spaced([pair for pair in self.pairs if pair.source != pair.target], SHOTS):
            source, target = (opening(text, _SHOT_CHARACTERS) for text in (pair.source, pair.target))
            turns += [_request(source), {"role": "assistant", "content": target}]
        while turns and not self.teacher.has_room([*turns, _request(longest)], _REWRITE_TOKENS):
            del turns[-2:]
        return turns

    def _like_the_pairs(self, rewrites: list[Demonstration]) -> list[bool]:
        """Which rewrites have the style, keep the answer and invent little, as far as the user's own pairs do."""
        own, both = len(self.pairs), [*self.pairs, *rewrites]
        texts = [(pair.source, pair.target) for pair in both]
        borrowed = np.array([borrowed_share(*text) for text in texts])
        checks = np.array(
            [
                [bool(pair.target) for pair in both],
                style_scores(texts[:own], texts) >= LEAST_STYLE,
                borrowed >= _LEAST_BORROWED * borrowed[:own].min(),
                [keeps_answer(question_of(prompt or ""), source, target) for prompt, source, target in both],
            ]
        )
        trusted = checks[:, :own].mean(axis=1) >= _TRUSTED
        return [bool(passed.all()) for passed in checks[trusted, own:].T]


def _request(text: str) -> dict[str, str]:
    return {"role": "user", "content": f"Rewrite: {text}"}
