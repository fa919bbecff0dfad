"""Write the replies that an adapter learns from: many, to varied tasks, so that all they share is the style."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hf_icv.fit.calibration import spaced
from hf_icv.fit.examples import Demonstration, Instructions
from hf_icv.fit.methods.practice.lessons import Lesson, Notebook, key_of
from hf_icv.fit.methods.practice.rewriting import Rewriter
from hf_icv.fit.prompts import REPLY_TOKENS, Kind
from hf_icv.passes.teachers import Teacher
from hf_icv.quality import warn_of_quality
from hf_icv.text.repeats import before_looping
from hf_icv.text.rewrites import shared_changes
from hf_icv.text.sentences import opening, whole_sentences
from hf_icv.tokens.prompts import Messages, as_turns, instructed, question_of

_ANSWER_TOKENS = 32  # of a short answer, which its style may lengthen
_CHARACTERS_PER_TOKEN = 6  # a teacher that is a function has no limit of tokens
_COMPARED = 24
_OWN: tuple[Kind, ...] = ("code", "exact")


@dataclass(frozen=True)
class Writer:
    """Fills in what a notebook lacks. What must stay as it is comes from the `student`, the model that is steered."""

    notebook: Notebook
    teacher: Teacher
    student: Teacher

    def from_pairs(self, pairs: Sequence[Demonstration]) -> None:
        """Each reply is a plain answer whose prose the teacher has rewritten as the pairs do."""
        rewriter = Rewriter(self.teacher, pairs)
        # Of a long answer, a style that shortens uses only the opening.
        long = _ANSWER_TOKENS if rewriter.shortens else REPLY_TOKENS["long"]
        self._answer(self.teacher, {"short": _ANSWER_TOKENS, "long": long}, "Answering practice prompts")
        self._keep(_OWN if rewriter.shortens else ("exact",))
        self.notebook.fill(lambda each: each.reply is None, rewriter.rewrite, "Rewriting the answers")

        styled = self._styled()
        if (good := sum(bool(each.reply) for each in styled)) < len(styled) / 5:
            failed = next((each for each in styled if each.dropped), None)
            sample = f" It rewrote {failed.answer!r} as {failed.dropped[0]!r}." if failed else ""
            warn_of_quality(
                f"Only {good} of {len(styled)} practice replies were rewritten in the style of the pairs, so "
                f"the adapter may learn the pairs' words and lose its answers.{sample} Give {self._better_teacher}."
            )

    def from_instructions(self, given: Instructions) -> None:
        """Each reply is the teacher's own when it is given one wording of its side's instruction too."""

        def told(lesson: Lesson) -> Messages:
            wordings = given.wordings if lesson.strength > 0 else given.opposites
            # By the prompt, so that its two sides get wordings that belong together, and so does a resumed fit.
            wording = wordings[zlib.crc32(key_of(lesson.turns).encode()) % len(wordings)]
            return as_turns(instructed(lesson.prompt, wording, chat=True))

        def obey(lessons: list[Lesson]) -> list[Lesson]:
            chats = list(map(told, lessons))
            written = self.teacher.write(chats, [REPLY_TOKENS[each.kind] for each in lessons])
            # A reply that ends by itself repeats on purpose, as a song does.
            return [
                each.having(reply=text if ended else before_looping(text), ends=ended)
                for each, (text, ended) in zip(lessons, written, strict=True)
            ]

        if not given.opposites:  # strength −1 learns from these not to loop
            self._answer(self.student, {"long": REPLY_TOKENS["long"]}, "Answering without the instruction")
        self.notebook.fill(
            lambda each: each.kind not in _OWN and each.reply is None, obey, "Answering with the instruction"
        )
        for strength, side in {1: "instruction", -1: "opposite"}.items():
            own = [each for each in self._styled() if each.strength == strength]
            if (strength > 0 or given.opposites) and not any(each.reply for each in own):
                raise ValueError(
                    f"The teacher wrote nothing for any practice prompt under the {side}. Check that its context holds "
                    f"that, a prompt and {REPLY_TOKENS['short']} new tokens, or give {self._better_teacher}."
                )
        if given.opposites:
            self._check_contrast()
        else:
            self._check_obedience()
        self._keep(_OWN)

    def with_whole_answers(self) -> list[Lesson]:
        """The lessons, with the student's long answers in place of the openings that a short style was made from."""
        long = [each for each in self.notebook.lessons if each.kind == "long"]
        written = self.student.write([each.turns for each in long], [REPLY_TOKENS["long"]] * len(long))
        others = [each for each in self.notebook.lessons if each.kind != "long" and each.reply]
        return others + [each.having(answer=text) for each, (text, _) in zip(long, written, strict=True)]

    @property
    def _better_teacher(self) -> str:
        return "a larger model as teacher" + (" and a new practice file" if self.notebook.path else "")

    def _styled(self) -> list[Lesson]:
        return [each for each in self.notebook.lessons if each.kind not in _OWN]

    def _answer(self, writer: Teacher, tokens: Mapping[Kind, int], what: str) -> None:
        """Plain answers to the kinds of prompt in `tokens`."""

        def answer(lessons: list[Lesson]) -> list[Lesson]:
            written = writer.write([each.turns for each in lessons], [tokens[each.kind] for each in lessons])
            answered = []
            for each, (text, ended) in zip(lessons, written, strict=True):
                draft = text if ended or each.kind in _OWN else whole_sentences(text)
                draft = opening(draft, _CHARACTERS_PER_TOKEN * tokens[each.kind])
                answered.append(each.having(answer=draft, ends=ended and draft == text))
            return answered

        self.notebook.fill(lambda each: each.kind in tokens and (each.answer, each.reply) == (None, None), answer, what)

    def _keep(self, kinds: Sequence[Kind]) -> None:
        """Have the student do the tasks that must stay done, and practise these `kinds` just as it wrote them."""
        self._answer(self.student, {kind: REPLY_TOKENS[kind] for kind in _OWN}, "Writing code and data")
        self.notebook.fill(
            lambda each: each.kind in kinds and each.reply is None,
            lambda lessons: [each.having(reply=each.answer) for each in lessons],
            None,
        )

    def _check_contrast(self) -> None:
        """A trait may lie in the meaning alone, so any difference between a prompt's two replies counts."""
        sides = [
            {key_of(each.turns): each for each in self._styled() if each.strength == strength and each.reply}
            for strength in (1, -1)
        ]
        both = [(each, sides[1][key]) for key, each in sides[0].items() if key in sides[1]]
        if len(alike := [each for each, other in both if each.reply == other.reply]) > len(both) / 2:
            warn_of_quality(
                f"The teacher does not seem to follow the instructions: {len(alike)} of {len(both)} prompts got the "
                f"same reply under both. Asked {question_of(alike[0].prompt)!r}, it wrote {alike[0].reply!r}. An "
                f"adapter does no better than its teacher, so give {self._better_teacher}."
            )

    def _check_obedience(self) -> None:
        """Against the teacher's answers to a few prompts without the instruction. Users' own lines are trusted."""

        def chosen() -> Sequence[Lesson]:
            written = [each for each in self.notebook.lessons if each.kind == "short" and each.reply and each.style]
            return spaced(written, _COMPARED)

        def answer(lessons: list[Lesson]) -> list[Lesson]:
            written = self.teacher.write([each.turns for each in lessons], [REPLY_TOKENS["short"]] * len(lessons))
            return [each.having(answer=plain.text) for each, plain in zip(lessons, written, strict=True)]

        unanswered = [each for each in chosen() if each.answer is None]
        self.notebook.fill(lambda each: each in unanswered, answer, "Answering without it")
        some = chosen()
        pairs = [(each.answer or "", each.reply or "") for each in some]
        changed = shared_changes(pairs) if len(pairs) > 3 else np.array([before != after for before, after in pairs])
        if changed.sum() < len(some) / 2:
            sample = some[int(changed.argmin())]
            warn_of_quality(
                f"The teacher does not seem to follow the instruction: only {changed.sum()} of {len(some)} replies "
                f"changed in a common way. Asked {question_of(sample.prompt)!r}, it wrote {sample.reply!r}. An adapter "
                f"does no better than its teacher, so give {self._better_teacher}, or use from_demonstrations."
            )
