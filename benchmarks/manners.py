"""The manners and the questions of the chat benchmark. The pairs and the questions are model-written."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.tasks import DATA
from hf_icv import read_pairs


def in_capitals(text: str) -> bool:
    return sum(map(str.isupper, text)) >= 0.8 * max(1, sum(map(str.isalpha, text)))


def in_french(text: str) -> bool:
    french = re.findall(r"\b(?:les?|la|une?|des?|est|et|du|pour|que|qui|dans|vous|sont|il|en|au|par)\b", text.lower())
    english = re.findall(r"\b(?:the|is|and|of|to|for|that|in|you|are|it|with|by|this)\b", text.lower())
    return len(french) > 2 * len(english)


def is_brief(text: str) -> bool:
    return 0 < len(text.split()) <= 15


def exclaims(text: str) -> bool:
    return text.count("!") > re.sub(r"(?m)^\s*\d+\.", "", text).count(".")  # a list's numbers end no sentence


def is_bulleted(text: str) -> bool:
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return bool(lines) and all(line.startswith(("-", "* ", "•")) for line in lines)


def in_lower_case(text: str) -> bool:
    return text.islower()


def talks_like_a_pirate(text: str) -> bool:
    return bool(re.search(r"(?i)\b(?:a+rr+|ahoy|avast|aye|matey|hearty|hearties|landlubbers?|savvy|ye|yer)\b", text))


class Manner(NamedTuple):
    instruction: str
    judge: Callable[[str], bool]


MANNERS = {
    "exclamations": Manner("End every sentence with an exclamation mark.", exclaims),
    "bullets": Manner("Answer only in bullet points that start with a dash.", is_bulleted),
    "brevity": Manner("Answer in at most ten words.", is_brief),
    "pirate": Manner("Talk like a pirate.", talks_like_a_pirate),
    "lowercase": Manner("Answer in lower-case letters only.", in_lower_case),
    "capitals": Manner("Answer in capital letters only.", in_capitals),
    "french": Manner("Answer in French.", in_french),
}


class Question(NamedTuple):
    split: str
    kind: str
    """It is "known" for general knowledge, "told" if the answer is in a system prompt, and "later" for a third turn."""
    messages: list[dict[str, str]]
    expected: str


def questions(split: str) -> list[Question]:
    every = (Question(**json.loads(line)) for line in (DATA / "questions.jsonl").read_text("utf-8").splitlines())
    return [question for question in every if question.split == split]


def pairs_of(manner: str) -> list[tuple[Any, ...]]:
    folder = DATA.parents[1] / "examples/data" if manner == "pirate" else DATA
    return read_pairs(folder / f"{manner}.jsonl")
