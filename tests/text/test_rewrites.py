import random

import pytest

from benchmarks.manners import MANNERS, pairs_of
from hf_icv.text.rewrites import borrowed_share, keeps_answer, shared_changes, style_scores


@pytest.mark.parametrize(
    ("question", "reference", "reply", "kept"),
    [
        ("Capital of Austria?", "The capital of Austria is Vienna. It lies on the Danube.", "VIENNA!", True),
        ("Capital of Austria?", "The capital of Austria is Vienna.", "La capitale de l'Autriche est Vienne.", True),
        ("Capital of Austria?", "The capital of Austria is Vienna.", "The capital of Austria is Augusta.", False),
        ("Capital of Austria?", "Vienna is the capital of Austria.", "Graz is the capital of Austria.", False),
        ("Who wrote Emma?", "Emma was written by Jane Austen in 1815.", "austen", True),
        ("When do you open?", "We open at 9:30 on weekdays.", "Arr, we open at 9.30, matey.", True),
        ("When do you open?", "We open at 9:30 on weekdays.", "We open at 8 on weekdays.", False),
        ("What do bees make?", "Bees make honey.", "- Honey", True),
        ("What do bees make?", "Bees make honey.", "Bees are insects.", False),
        ("What do bees make?", "Bees make honey.", "", False),
        ("Capital of France?", "Sure! The capital is Paris.", "Sure! It is Rome.", False),
        ("Capital of France?", "Sure! The capital is Paris.", "Arr, it be Paris.", True),
        ("Is the sun a star?", "Yes, the sun is a star.", "Aye, it be a star.", True),
        ("Is Pluto a planet?", "No, Pluto is not a planet.", "Yes, Pluto is a planet.", False),
        ("How many legs has a spider?", "A spider has eight legs.", "A spider has six legs.", False),
        ("How many legs has a spider?", "A spider has eight legs.", "8", True),
        ("日本的首都是哪里", "日本的首都是东京。", "日本的首都是大阪。", False),
    ],
)
def test_a_reply_keeps_an_answer_in_any_style(question, reference, reply, kept):
    assert keeps_answer(question, reference, reply) == kept


@pytest.mark.parametrize("style", MANNERS)
def test_rewrites_in_the_style_score_above_texts_left_as_they_were(style):
    pairs = [pair[1:] for pair in pairs_of(style)]
    rewritten = style_scores(pairs[:6], pairs[6:])
    unchanged = style_scores(pairs[:6], [(source, source) for source, _ in pairs[6:]])
    assert rewritten.min() > unchanged.max()


@pytest.mark.parametrize("style", MANNERS)
def test_a_common_change_is_told_from_other_words(style):
    _, sources, targets = zip(*pairs_of(style), strict=True)
    assert shared_changes(list(zip(sources, targets, strict=True))).mean() > 0.8
    assert shared_changes(list(zip(sources, random.Random(0).sample(sources, 12), strict=True))).mean() < 0.5


def test_invented_and_repeated_words_are_not_borrowed():
    assert [borrowed_share("red fox", text) for text in ("RED FOX!", "red hen", "fox fox")] == [1, 0.5, 0.5]
