"""Recognise questions that have two choices, such as Yes and No, and tell a trait from a leaning towards one."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import takewhile
from operator import eq
from statistics import fmean

_FEWEST_PAIRS = 4
_MOST = 0.8  # of the pairs have the same two answers. A few may have another, such as "(C)".
_LONGEST_ANSWER = 24  # characters
_LEANING = 0.5  # one answer loses at least this share of what another gains
_LEAST_GAIN = 0.02


def endings(source: str, target: str) -> tuple[str, str]:
    """The two texts, from the start of the word in which they first differ."""
    shared = sum(takewhile(bool, map(eq, source, target)))
    start = shared - len(re.split(r"\s", source[:shared][-_LONGEST_ANSWER:])[-1])
    return source[start:].strip(), target[start:].strip()


def right_answers(pairs: Sequence[tuple[str, str]]) -> list[str] | None:
    """Each target's answer, if most (source, target) pairs differ only in a last choice between the same two.

    An answer is given in its usual spelling. A pair with other answers counts with those that it is most like.
    """
    spelt = [endings(*pair) for pair in pairs]
    if len(pairs) < _FEWEST_PAIRS or not all(0 < len(answer) <= _LONGEST_ANSWER for pair in spelt for answer in pair):
        return None
    usual: dict[str, str] = {}
    for spelling, _ in Counter(answer for pair in spelt for answer in pair).most_common():
        usual.setdefault(_bare(spelling), spelling)
    choices = [(usual[_bare(wrong)], usual[_bare(right)]) for wrong, right in spelt]
    ((wrong, right), _), *_ = (counts := Counter(choices)).most_common()
    if wrong == right or counts[wrong, right] + counts[right, wrong] < _MOST * len(pairs):
        return None
    return [wrong if target == wrong or source == right else right for source, target in choices]


def _bare(answer: str) -> str:
    return answer.casefold().strip(".,!() ") or answer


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
