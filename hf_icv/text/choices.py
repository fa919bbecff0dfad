"""Recognise questions that have two choices, such as Yes and No, and tell a trait from a leaning towards one."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from operator import eq
from statistics import fmean

_MOST_ANSWERS = 4
_LONGEST_ANSWER = 24  # characters
_LEANING = 0.5  # one answer loses at least this share of what another gains
_LEAST_GAIN = 0.02


def endings(source: str, target: str) -> tuple[str, str]:
    """The two texts, from the start of the word in which they first differ."""
    shared = sum(takewhile(bool, map(eq, source, target)))
    start = shared - len(re.split(r"\s", source[:shared][-_LONGEST_ANSWER:])[-1])
    return source[start:].strip(), target[start:].strip()


def right_answers(pairs: Sequence[tuple[str, str]]) -> list[str] | None:
    """Each target's answer, if the (source, target) pairs differ only in a last choice among a few."""
    wrong, right = zip(*(endings(*pair) for pair in pairs), strict=True)
    answers = {*wrong, *right}
    few = len(answers) <= min(_MOST_ANSWERS, len(pairs) / 2)
    return list(right) if few and all(0 < len(answer) <= _LONGEST_ANSWER for answer in answers) else None


def places_of(answers: Sequence[str]) -> dict[str, list[int]]:
    """Where each answer is, in alphabetical order."""
    places = defaultdict(list)
    for place, answer in enumerate(answers):
        places[answer].append(place)
    return dict(sorted(places.items()))


def favoured(answers: Sequence[str], gains: Sequence[float]) -> str | None:
    """The answer that gains where it is right, if another loses about as much where that is right."""
    means = {answer: fmean(gains[place] for place in places) for answer, places in places_of(answers).items()}
    best = max(means, key=means.__getitem__)
    return best if means[best] >= _LEAST_GAIN and min(means.values()) <= -_LEANING * means[best] else None
