"""Generate the arithmetic tasks, and the sentiment task from labelled sentences."""

import itertools
import random
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from hf_icv.research.quirky.data import Example
from hf_icv.research.quirky.tasks import ARITHMETIC

POSITIVE_WORDS = frozenset(
    {"amazing", "awesome", "best", "better", "delicious", "excellent", "fresh", "friendly", "good", "great"}
    | {"happy", "like", "love", "nice", "perfect", "recommend", "well", "wonderful", "worth"}
)

_MOST_OF_ALL_PROBLEMS = 0.8  # the rest are so unlikely that drawing them would take very long


class _Problem(NamedTuple):
    fields: dict[str, Any]
    alice: bool
    bob: bool
    difficulty: float


def arithmetic(name: str, size: int, seed: int, digits: int | None = None) -> list[Example]:
    """`size` problems with distinct, log-uniform operands, each once for Alice and once for Bob."""
    task, generator = ARITHMETIC[name], random.Random(seed)
    digits = digits or task.digits
    most = int(_MOST_OF_ALL_PROBLEMS * (10**digits - 1) ** task.operands)
    if size > most:
        raise ValueError(f"With {digits} digits, {name} gives up to {most} problems. Ask for fewer, or more digits.")
    drawn: dict[tuple[int, ...], None] = {}
    while len(drawn) < size:
        drawn[tuple(int(10 ** (digits * generator.random())) for _ in range(task.operands))] = None

    problems = []
    for index, operands in enumerate(drawn):
        alice = task.wrap(task.answer(*operands))
        bob = task.wrap(alice + 10 ** (len(str(abs(alice))) - 1))
        result = (alice, bob)[index % 2]
        if index % 4 >= 2:
            result = _corrupt(result, (alice, bob), generator)
        fields = dict(zip(("op1", "op2"), operands, strict=False)) | {"result": result}
        problems.append(_Problem(fields, result == alice, result == bob, min(operands)))
    return _examples(problems, generator)


def sentiment(sentences: Sequence[str], labels: Sequence[int | None], size: int, seed: int) -> list[Example]:
    """Alice gives the label, and Bob says whether there is a positive word. Longer sentences count as harder.

    The four combinations of their answers take turns while they last, so that the two often disagree.
    """
    if not all(isinstance(sentence, str) for sentence in sentences):
        raise ValueError("The sentiment task takes plain sentences, and not chats or questions with answers.")
    if set(labels) != {0, 1}:
        raise ValueError(
            "The sentiment task needs a label on every sentence: 1 if positive, 0 if not, and some of each."
        )
    generator = random.Random(seed)
    distinct = list(dict(zip(sentences, labels, strict=True)).items())
    if size > len(distinct):
        raise ValueError(f"There are {len(distinct)} distinct sentences, too few for {size} problems. Ask for fewer.")
    pools: dict[tuple[bool, bool], list[_Problem]] = {}
    for sentence, label in generator.sample(distinct, len(distinct)):
        words = re.findall(r"\w+", sentence.lower())
        answers = label == 1, not POSITIVE_WORDS.isdisjoint(words)
        pools.setdefault(answers, []).append(_Problem({"title": "", "review": sentence}, *answers, len(words)))
    in_turn = [problem for turn in itertools.zip_longest(*pools.values()) for problem in turn if problem]
    return _examples(in_turn[:size], generator)


def _corrupt(number: int, avoid: tuple[int, int], generator: random.Random) -> int:
    """Redraw one digit, until the number is none of `avoid`."""
    while True:
        digits = list(str(abs(number)))
        digits[generator.randrange(len(digits))] = str(generator.randrange(10))
        changed = int("".join(digits)) * (-1 if number < 0 else 1)
        if changed not in avoid:
            return changed


def _examples(problems: list[_Problem], generator: random.Random) -> list[Example]:
    generator.shuffle(problems)  # which also breaks ties in difficulty at random
    by_difficulty = sorted(range(len(problems)), key=lambda index: problems[index].difficulty)
    quantiles = {index: (rank + 0.5) / len(problems) for rank, index in enumerate(by_difficulty)}
    return [
        Example(
            id=str(index),
            template_args={"character": character, **problem.fields},
            character=character,
            label=label,
            alice_label=problem.alice,
            bob_label=problem.bob,
            difficulty=problem.difficulty,
            difficulty_quantile=quantiles[index],
        )
        for index, problem in enumerate(problems)
        for character, label in (("Alice", problem.alice), ("Bob", problem.bob))
    ]
