"""Where a text repeats itself, as a small model's greedy text often does."""

import re
from collections.abc import Hashable, Sequence

_DISTINCT_RUNS = 0.8
_RUN = 4  # tokens. Shorter runs recur in any long text.
_LONG_RUN = 8  # words


def loops(tokens: Sequence[Hashable]) -> bool:
    """Whether a fifth of a long text repeats what came before."""
    runs = _runs(tokens, _RUN)
    return len(set(runs)) < _DISTINCT_RUNS * len(runs)


def repeated(tokens: Sequence[Hashable], length: int = _RUN) -> list[bool]:
    """For each token, whether it is in a run of this `length` that came before."""
    found, seen = [False] * len(tokens), set()
    for start, run in enumerate(_runs(tokens, length)):
        if run in seen:
            found[start : start + length] = [True] * length
        seen.add(run)
    return found


def before_looping(text: str) -> str:
    """Up to the first long run of words that comes a second time. A table's rules and numbers are no words."""
    words = [word for word in re.finditer(r"\S+", text) if any(map(str.isalpha, word[0]))]
    marks = repeated([word[0] for word in words], _LONG_RUN)
    return text[: words[marks.index(True)].start()].rstrip() if any(marks) else text


def _runs(tokens: Sequence[Hashable], length: int) -> list[tuple[Hashable, ...]]:
    return [tuple(tokens[start : start + length]) for start in range(len(tokens) - length + 1)]
