"""Cut a reply into passages that can be rewritten one at a time, and join the rewrites."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from statistics import fmean
from typing import NamedTuple, Self

from hf_icv.text.sentences import sentences

FENCED = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
"""A block of code, even one that was cut off."""
# That, or else a paragraph.
_BLOCK = re.compile(rf"(?P<gap>\s*)(?P<text>{FENCED.pattern}|\S.*?(?=\s*\n\s*(?:\n|```)|\s*\Z))", re.DOTALL)
_STRUCTURE = re.compile(r"```|^\s*(?:[{}<|\]]|\[\s*[\"{\d]|\[$|def |class |import )|[;{]$", re.MULTILINE)
_INLINE_CODE = re.compile(r"`[^`\n]+`")
_PIECE = re.compile(r"\w+|[^\w\s]")
_PASSAGE_CHARACTERS = 160  # about as long as the pairs that show how to rewrite it
_END_CHARACTERS = 1000
_MOST = 0.8


class Passage(NamedTuple):
    gap: str
    """The white space before it."""
    text: str
    is_prose: bool


def passages(reply: str) -> list[Passage]:
    """Code, JSON, markup and tables stay whole. Prose is cut at the ends of lines and between sentences."""
    found = []
    for gap, block in (match.groups() for match in _BLOCK.finditer(reply)):
        if _STRUCTURE.search(block):
            found.append(Passage(gap, block, False))
            continue
        for line in re.findall(r"\s*[^\n]+", gap + block):
            for part in _grouped(sentences(line)):
                found.append(Passage(part[: len(part) - len(part.lstrip())], part.strip(), True))
    return found


def _grouped(parts: Sequence[str]) -> list[str]:
    groups: list[str] = []
    for part in filter(str.strip, parts):
        if groups and len(groups[-1] + part) <= _PASSAGE_CHARACTERS:
            groups[-1] += part
        else:
            groups.append(part)
    return groups


def structure_of(reply: str) -> list[str]:
    """The parts that are not prose."""
    return [passage.text for passage in passages(reply) if not passage.is_prose]


def with_code_of(source: str, rewrite: str) -> str:
    """The rewrite with the source's `inline code` put back, if it has as many spans."""
    spans = _INLINE_CODE.findall(source)
    if len(spans) != len(_INLINE_CODE.findall(rewrite)):
        return rewrite
    return _INLINE_CODE.sub(lambda _: spans.pop(0), rewrite)


@dataclass(frozen=True)
class Joinery:
    """What a style does to a reply as a whole, which rewriting its passages apart would do to each of them."""

    opens: bool
    """Whether it puts something before the reply, such as a title, that it does not put before each sentence."""
    closes: bool
    breaks_lines: bool
    """Whether it gives each sentence a line."""

    @classmethod
    def of(cls, pairs: Sequence[tuple[str, str]]) -> Self:
        """From (source, target). Only a source of several sentences can tell a reply from a sentence."""
        telling = [(_ends(source), _ends(target)) for source, target in pairs if len(sentences(_ends(source))) > 1]
        if not telling:
            return cls(opens=False, closes=False, breaks_lines=False)
        opens, closes, breaks_lines = zip(*(_frame(*pair) for pair in telling), strict=True)
        return cls(fmean(opens) >= _MOST, fmean(closes) >= _MOST, fmean(breaks_lines) >= _MOST)

    def join(self, rewritten: Sequence[tuple[Passage, str]], ends: bool) -> str:
        """One reply from passages and their rewrites. Unless it `ends`, more was to come."""
        reply = ""
        for place, (passage, rewrite) in enumerate(rewritten, start=1):
            start, stop = _span(passage.text, rewrite)
            start = start if self.opens and reply else 0
            stop = stop if self.closes and not (ends and place == len(rewritten)) else len(rewrite)
            gap = "\n" if self.breaks_lines and "\n" not in passage.gap else passage.gap
            reply += (gap if reply else "") + rewrite[start:stop]
        return reply


def _ends(text: str) -> str:
    """Without the middle of a very long text, since comparing two takes quadratic time."""
    return text if len(text) <= 2 * _END_CHARACTERS else text[:_END_CHARACTERS] + text[-_END_CHARACTERS:]


def _frame(source: str, target: str) -> tuple[bool, bool, bool]:
    start, stop = _span(source, target)
    head, body, tail = target[:start].strip(), target[start:stop], target[stop:].strip()
    first, second, *_ = sentences(source)
    between = target[_span(first, target)[1] : _span(second, target)[0]].strip()
    return bool(head) and not between, bool(tail) and not between, body.count("\n") > source.count("\n")


def _span(source: str, rewrite: str) -> tuple[int, int]:
    """Where the source lies in its rewrite, less what was only added before or after it."""
    pieces = list(_PIECE.finditer(rewrite))
    before, after = [piece.casefold() for piece in _PIECE.findall(source)], [piece[0].casefold() for piece in pieces]
    edits = SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    if not before or not after:
        return 0, len(rewrite)
    (first, _, _, _, start), (last, _, _, stop, _) = edits[0], edits[-1]
    return pieces[start].start() if first == "insert" else 0, pieces[stop - 1].end() if last == "insert" else len(
        rewrite
    )
