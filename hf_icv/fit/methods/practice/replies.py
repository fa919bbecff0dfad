"""Write the replies that a vector learns from: many, on many subjects, so that all they share is the style."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hf_icv.backbone.workers import ALONE, Workers
from hf_icv.fit.calibration import spaced
from hf_icv.fit.examples import Demonstration
from hf_icv.fit.methods.practice.teachers import Teacher, Written
from hf_icv.quality import warn_of_quality
from hf_icv.text.rewrites import borrowed_share, keeps_answer, shared_changes, style_scores
from hf_icv.text.sentences import opening, whole_sentences
from hf_icv.tokens.prompts import Messages, as_turns, instructed, question_of

ANSWER_TOKENS = 32
REPLY_TOKENS = 48
SHOTS = 6

_ANSWER_CHARACTERS = 200  # a teacher that is a function has no limit of tokens
_SHOT_CHARACTERS = 400
_LEAST_STYLE = 0.35
_LEAST_BORROWED = 0.7  # times the least that a user's own target borrows from its source
_TRUSTED = 0.8  # a check on rewrites counts if this share of the user's own pairs pass it
_SHORTER = 0.7  # targets under this share of their sources' length show that ending early is the style
_COMPARED = 24


class PracticeReply(NamedTuple):
    prompt: Messages
    reply: str
    ends: bool
    """Whether the turn should end here."""


def rewritten_replies(
    teacher: Teacher, prompts: Sequence[Messages], pairs: Sequence[Demonstration], workers: Workers = ALONE
) -> list[PracticeReply]:
    """The opening of the teacher's own reply to each prompt, as it rewrites that after some of the pairs."""
    answers = teacher.write(prompts, ANSWER_TOKENS, "Answering practice prompts", workers)
    drafts = [_draft(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True) if answer.text]
    shots = _shots(teacher, pairs, max((draft.reply for draft in drafts), key=len, default=""))
    rewrites: list[Written] = []
    if drafts and shots:
        requests = [[*shots, _request(draft.reply)] for draft in drafts]
        rewrites = teacher.write(requests, REPLY_TOKENS, "Rewriting the answers", workers)
    both = [(draft, rewrite) for draft, rewrite in zip(drafts, rewrites, strict=False) if rewrite.text]

    shortens = sum(len(pair.target) for pair in pairs) < _SHORTER * sum(len(pair.source) for pair in pairs)
    candidates = [Demonstration(draft.prompt, draft.reply, rewrite.text) for draft, rewrite in both]
    replies = [
        PracticeReply(draft.prompt, rewrite.text, rewrite.ended and (draft.ends or shortens))
        for (draft, rewrite), good in zip(both, _like_the_pairs(candidates, pairs), strict=True)
        if good
    ]
    if len(replies) < len(prompts) / 5:
        sample = "".join(f" It rewrote {pair.source!r} as {pair.target!r}." for pair in candidates[:1])
        warn_of_quality(
            f"Only {len(replies)} of {len(prompts)} practice replies were rewritten in the style of the pairs, so "
            f"the adapter may learn the pairs' words and lose its answers.{sample} Give a larger model as teacher."
        )
    return replies


def instructed_replies(
    teacher: Teacher, prompts: Sequence[Messages], instruction: str, workers: Workers = ALONE
) -> list[PracticeReply]:
    """The teacher's reply to each prompt when it is given the instruction too."""
    chats = [as_turns(instructed(prompt, instruction, chat=True)) for prompt in prompts]
    written = teacher.write(chats, REPLY_TOKENS, "Answering with the instruction", workers)
    replies = [PracticeReply(prompt, *reply) for prompt, reply in zip(prompts, written, strict=True) if reply.text]
    if not replies:
        raise ValueError(
            "The teacher wrote nothing for any practice prompt. Check that its context holds a prompt, the "
            f"instruction and {REPLY_TOKENS} new tokens, or give another teacher."
        )
    some = spaced(replies, _COMPARED)
    plain = teacher.write([each.prompt for each in some], REPLY_TOKENS, "Answering without it", workers)
    pairs = [(without.text, each.reply) for without, each in zip(plain, some, strict=True)]
    changed = shared_changes(pairs) if len(pairs) > 3 else np.array([before != after for before, after in pairs])
    if changed.mean() < 0.5:
        sample = some[int(changed.argmin())]
        warn_of_quality(
            f"The teacher does not seem to follow the instruction: only {changed.sum()} of {len(some)} replies "
            f"changed in a common way. Asked {question_of(sample.prompt)!r}, it wrote {sample.reply!r}. An adapter "
            "does no better than its teacher, so give a larger model as teacher, or use from_demonstrations."
        )
    return replies


def _draft(prompt: Messages, answer: Written) -> PracticeReply:
    text = opening(answer.text if answer.ended else whole_sentences(answer.text), _ANSWER_CHARACTERS)
    return PracticeReply(prompt, text, answer.ended and text == answer.text)


def _request(text: str) -> dict[str, str]:
    return {"role": "user", "content": f"Rewrite: {text}"}


def _shots(teacher: Teacher, pairs: Sequence[Demonstration], longest: str) -> list[dict[str, str]]:
    """Turns in which the pairs are rewritten, as many as leave room to rewrite the `longest` answer."""
    turns = []
    for pair in spaced([pair for pair in pairs if pair.source != pair.target], SHOTS):
        source, target = (opening(text, _SHOT_CHARACTERS) for text in (pair.source, pair.target))
        turns += [_request(source), {"role": "assistant", "content": target}]
    while turns and not teacher.has_room([*turns, _request(longest)], REPLY_TOKENS):
        del turns[-2:]
    return turns


def _like_the_pairs(rewrites: list[Demonstration], pairs: Sequence[Demonstration]) -> list[bool]:
    """Which rewrites have the style, keep the answer and invent little, as far as the user's own pairs do."""
    if not rewrites:
        return []
    own = list(spaced(pairs, 64))
    texts = [(pair.source, pair.target) for pair in (*own, *rewrites)]
    borrowed = np.array([borrowed_share(*text) for text in texts])
    checks = np.array(
        [
            style_scores(texts[: len(own)], texts) >= _LEAST_STYLE,
            borrowed >= _LEAST_BORROWED * borrowed[: len(own)].min(),
            [keeps_answer(question_of(prompt or ""), source, target) for prompt, source, target in (*own, *rewrites)],
        ]
    )
    trusted = checks[:, : len(own)].mean(axis=1) >= _TRUSTED
    return [bool(passed.all()) for passed in checks[trusted, len(own) :].T]
