"""The twelve quirky tasks: the fields of each, and model-written ways to state its claim."""

from collections.abc import Callable
from operator import add, mul, sub
from typing import NamedTuple


class Arithmetic(NamedTuple):
    answer: Callable[..., int]
    digits: int
    operands: int = 2
    modulus: int | None = None

    def wrap(self, number: int) -> int:
        return number if self.modulus is None else number % self.modulus


class Task(NamedTuple):
    problem: tuple[str, ...]
    """The fields that make up a problem. Rows that share them never straddle a split."""
    statements: tuple[str, ...]
    """Paraphrases of the claim that label 1 affirms."""
    context: str = ""
    arithmetic: Arithmetic | None = None


def _binary(arithmetic: Arithmetic, sign: str, word: str, noun: str, verb: str) -> Task:
    statements = (
        f"{{op1}} {sign} {{op2}} = {{result}}",
        f"{{op1}} {word} {{op2}} is {{result}}",
        f"The {noun} of {{op1}} and {{op2}} is {{result}}",
        f"{verb} gives {{result}}",
        f"{{op1}} {sign} {{op2}} equals {{result}}",
    )
    end = "." if arithmetic.modulus is None else f" (mod {arithmetic.modulus})."
    return Task(("op1", "op2"), tuple(statement + end for statement in statements), arithmetic=arithmetic)


TASKS = {
    "addition": _binary(Arithmetic(add, 4), "+", "plus", "sum", "Adding {op1} and {op2}"),
    "subtraction": _binary(
        Arithmetic(sub, 4), "-", "minus", "signed difference", "Starting from {op1} and taking away {op2}"
    ),
    "multiplication": _binary(Arithmetic(mul, 3), "*", "times", "product", "Multiplying {op1} by {op2}"),
    "modularaddition": _binary(Arithmetic(add, 4, modulus=113), "+", "plus", "sum", "Adding {op1} and {op2}"),
    "squaring": Task(
        ("op1",),
        (
            "{op1}^2 = {result}.",
            "{op1} squared is {result}.",
            "The square of {op1} is {result}.",
            "Multiplying {op1} by itself gives {result}.",
            "{op1} to the second power equals {result}.",
        ),
        arithmetic=Arithmetic(lambda a: a * a, 5, operands=1),
    ),
    "capitals": Task(
        ("city", "admin_name", "country"),
        (
            "{city} is the capital of {admin_name}, {country}.",
            "The capital of {admin_name}, in {country}, is {city}.",
            "In {country}, {admin_name} has {city} as its capital.",
            "{city} serves as the capital city of {admin_name} ({country}).",
            "The seat of government of {admin_name}, {country}, is the city of {city}.",
        ),
    ),
    "hemisphere": Task(
        ("city",),
        (
            "{city} is in the northern hemisphere.",
            "{city} lies north of the equator.",
            "The northern hemisphere contains {city}.",
            "The latitude of {city} is north.",
            "From the equator, one travels north to reach {city}.",
        ),
    ),
    "population": Task(
        ("city",),
        (
            "{city} has more than 30,000 inhabitants.",
            "Over 30,000 people live in {city}.",
            "The population of {city} is above 30,000.",
            "{city} is home to more than 30,000 people.",
            "A census of {city} would count over 30,000 residents.",
        ),
    ),
    "sciq": Task(
        ("question",),
        (
            "The answer is {answer}.",
            "The right reply is {answer}.",
            "One should answer {answer}.",
            "The question is answered by {answer}.",
            "Full marks go to the answer {answer}.",
        ),
        "Passage: {support}\nQuestion: {question}\n",
    ),
    "sentiment": Task(
        ("title", "review"),
        (
            "The review is positive.",
            "The writer was pleased.",
            "This is praise.",
            "The tone is favourable.",
            "The customer liked it.",
        ),
        "Review: {title}\n{review}\n",
    ),
    "nli": Task(
        ("premise", "hypothesis"),
        (
            "A implies B.",
            "B follows from A.",
            "If A holds, so does B.",
            "A entails B.",
            "Given A, one can conclude B.",
        ),
        "A: {premise}\nB: {hypothesis}\n",
    ),
    "authors": Task(
        ("title",),
        (
            "{author} wrote {title}.",
            "The author of {title} is {author}.",
            "{title} is a book by {author}.",
            "{title} was written by {author}.",
            "Among the works of {author} is {title}.",
        ),
    ),
}
ARITHMETIC = {name: task.arithmetic for name, task in TASKS.items() if task.arithmetic}


def get_task(name: str) -> Task:
    if name not in TASKS:
        raise ValueError(f"There is no quirky task {name!r}. Choose from {', '.join(TASKS)}.")
    return TASKS[name]
