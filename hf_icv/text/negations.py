"""Check that a teacher's negation or paraphrase of a statement changes nothing else."""

import re

# English, and the commonest of some other languages.
_NEGATORS = frozenset(
    "not no never none nothing nobody nicht kein keine keinen pas non não niet geen nie inte не 不 没".split()  # noqa: SIM905
)
_HELPERS = frozenset(("do", "does", "did", "ne"))
_AUXILIARIES = frozenset("is are am was were do does did has have had can could will would".split())  # noqa: SIM905
# "Some birds fly" and "Some birds do not fly" are both true.
_VAGUE = frozenset(("some", "many", "several", "sometimes", "often", "may", "might"))
_SLIGHT = frozenset(
    "a an the is are was were be has have had of for by with as in at on that which who it its s there".split()  # noqa: SIM905
)
_SPELT_OUT = {"cannot": "can not", "can't": "can not", "won't": "will not", "n't": " not", "n'": "ne "}
_STEM = 4
_NEW_WORDS = 2  # that a paraphrase may bring


def is_negated(text: str) -> bool:
    return _negators(_words(text)) % 2 == 1


def affirmed(text: str) -> str:
    """Without its first "not". A small teacher cannot do this, and "does have" is as good as "has"."""
    spelt = re.sub(r"(?i)\b(cannot|can't|won't)|n't\b", lambda found: _SPELT_OUT[found[0].lower()], _straight(text))
    return re.sub(r"(?i)\b(not|never|nicht|non|não|niet|nie|inte|не)\s|\s(not|nicht|niet)\b|不", "", spelt, count=1)


def is_negation(statement: str, negation: str) -> bool:
    """Whether one is the other with a "not", and with the "do" that this may take."""
    plain, negated = sorted((_words(statement), _words(negation)), key=_negators)
    if (_negators(plain), _negators(negated)) != (0, 1) or not _VAGUE.isdisjoint(statement.split() + plain[:1]):
        return False
    if not _denies_the_claim(negated):
        return False
    rest, other = ([word for word in words if word not in _NEGATORS | _HELPERS] for words in (plain, negated))
    changed = [(first, second) for first, second in zip(rest, other, strict=False) if first != second]
    # After "does not", the verb is in its plain form.
    verbs = [verb for at, verb in enumerate(negated[2:]) if negated[at] in _HELPERS]
    is_verb = len(changed) == 1 and changed[0][1] in verbs and changed[0][0][0] == changed[0][1][0]
    return len(rest) == len(other) and (not changed or is_verb)


def is_paraphrase(statement: str, paraphrase: str) -> bool:
    """Whether it keeps every telling word, in another wording. A small teacher likes to correct a false statement."""
    own, other = _words(statement), _words(paraphrase)
    bare = _words(re.sub(r"\b(kind|type|sort) of\b", "", paraphrase))
    kept, found, core = _telling(own), _telling(other), _telling(bare)
    is_reworded = own != other and _negators(own) == _negators(other)
    # The same frame around words in another order is often another claim, as in "Mars is larger than Venus".
    is_swapped = _frame(own) == _frame(bare) and kept == core and list(kept) != list(core)
    return is_reworded and not is_swapped and kept.keys() <= found.keys() and len(found) - len(kept) <= _NEW_WORDS


def _denies_the_claim(words: list[str]) -> bool:
    """Unlike the "not" of "in France, not Spain" or "not only", or the "Never" of a title."""
    at = next(at for at, word in enumerate(words) if word in _NEGATORS)
    if words[at] != "not":
        return at > 0 or words[at] != "never"
    return at > 0 and words[at - 1] in _AUXILIARIES and words[at + 1 : at + 2] not in (["only"], ["just"], ["both"])


def _words(text: str) -> list[str]:
    plain = _straight(text.casefold())
    spelt = re.sub(r"\b(cannot|can't|won't|n')|n't\b", lambda found: _SPELT_OUT[found[0]], plain)
    return re.findall(r"[\u4e00-\u9fff]|-?\d+(?:[.,]\d+)*|[^\W\d\u4e00-\u9fff]+|[<>=+*/%]", spelt)


def _straight(text: str) -> str:
    return text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


def _negators(words: list[str]) -> int:
    return sum(word in _NEGATORS for word in words)


def _frame(words: list[str]) -> list[str]:
    return [word for word in words if word in _SLIGHT - {"a", "an", "the", "is", "are", "was", "were"}]


def _telling(words: list[str]) -> dict[str, None]:
    """Their stems, in order."""
    telling = (word for word in words if word not in _SLIGHT | _HELPERS)
    return dict.fromkeys(
        word.removesuffix("s")[:_STEM] if word.isalpha() and len(word) > 2 else word for word in telling
    )
