import pytest

from hf_icv.text.sentences import is_cut_off, whole_sentences


@pytest.mark.parametrize(
    ("text", "whole"),
    [
        ("It is red. It is al", "It is red."),
        ('He said "no." Then', 'He said "no."'),
        ("Dr. J. Smith paid 3.50 for", "Dr. J. Smith paid 3.50 for"),
        ("Do this!\n1. Boil", "Do this!"),
        ("It is red.", "It is red."),
    ],
)
def test_an_unfinished_last_sentence_is_dropped(text, whole):
    assert whole_sentences(text) == whole


@pytest.mark.parametrize(
    ("text", "source", "cut_off"),
    [
        ("It is Tokyo.", "The capital", False),
        ("It is Tokyo 🗼", None, False),
        ("Tokyo", "Tokyo is the capital.", False),
        ("about eight minutes", "Boil it for eight minutes.", False),
        ("THE CAPITAL OF", "The capital of Japan is Tokyo.", True),
        ("La capitale du", "The capital of", True),
        ("东京是日本的首都它位于本州岛的东部并且", "是东京。", True),
        ("जापान की राजधानी टोक्यो के", "It is Tokyo.", True),
        ("Arr, the capital be", "It is Tokyo.", True),
        ("I love it ❤️", None, False),
        ("Well, matey,", "It is Tokyo.", True),
        ("Arr, the capital o' Japan be a", "It is Tokyo.", True),
    ],
)
def test_a_cut_text_is_told_from_a_short_one(text, source, cut_off):
    assert is_cut_off(text, source) == cut_off
