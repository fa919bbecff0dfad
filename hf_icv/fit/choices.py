"""Demonstrations that are questions with two choices. Only the token that makes the choice tells of the trait."""

from collections.abc import Sequence
from itertools import cycle, islice

from hf_icv.fit.calibration import spaced
from hf_icv.fit.examples import Demonstrations, Examples, Instructions, Unpaired, are_replies
from hf_icv.quality import warn_of_quality
from hf_icv.runtime.plan import Edit
from hf_icv.runtime.predictor import Predictor
from hf_icv.text.choices import favoured, places_of, right_answers
from hf_icv.tokens.encoding import Encoded, Reply, shared_length

_CHECKED = 12  # questions of each answer


def answers_of(given: Demonstrations | Instructions) -> list[str] | None:
    """Each pair's right answer, if they are such questions."""
    if isinstance(given, Instructions | Unpaired) or not (answers := right_answers([pair[1:] for pair in given])):
        return None
    # "The soup was good" against "The soup was bad", with the same word always wanted, is a style.
    is_whole_reply = are_replies(given) and len({pair.target for pair in given}) <= len(given) / 2
    return answers if len(set(answers)) > 1 or is_whole_reply else None


def at_the_choice(examples: Examples) -> list[tuple[Encoded, Encoded]]:
    """Each source and target as the first token in which they differ, after all that they share."""
    pairs = []
    for index, (source, target) in enumerate(examples.pairs(closed=True)):
        if not 0 < (start := shared_length(source.ids, target.ids)) < min(len(source.ids), len(target.ids)):
            raise ValueError(f"The model cannot tell the two choices of pairs[{index}] apart by a token. Reword them.")
        pairs.append((Encoded(source.ids[: start + 1], start), Encoded(target.ids[: start + 1], start)))
    return pairs


def balanced(examples: Examples, answers: Sequence[str]) -> Examples:
    """At the choice, with each answer right equally often, so that the answers themselves cancel out."""
    pairs, groups = at_the_choice(examples), places_of(answers).values()
    chosen = [pairs[place] for places in groups for place in islice(cycle(places), max(map(len, groups)))]
    return Examples([Reply(source) for source, _ in chosen], [Reply(target) for _, target in chosen], paired=True)


def warn_of_leaning(predictor: Predictor, edit: Edit, examples: Examples, answers: Sequence[str]) -> None:
    if len(groups := places_of(answers)) == 1:
        warn_of_quality(
            f"Every question's target is {answers[0]!r}, so the adapter learns only a leaning towards that answer. Add "
            "as many questions whose target is the other one."
        )
        return
    pairs, places = at_the_choice(examples), [place for own in groups.values() for place in spaced(own, _CHECKED)]
    texts = [text for place in places for text in pairs[place]]
    low, high = (predictor.log_likelihoods(texts, edit.with_settings(strength=sign)) for sign in (-1.0, 1.0))
    gains = (high[1::2] - high[::2]).sigmoid() - (low[1::2] - low[::2]).sigmoid()
    if answer := favoured([answers[place] for place in places], gains.tolist()):
        warn_of_quality(
            f"The adapter mostly moves the leaning towards {answer!r}, whatever the question, and not the trait. "
            "Use method='choices', which is the default for such questions, more of them, or a larger model."
        )
