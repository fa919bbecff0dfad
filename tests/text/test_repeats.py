import pytest

from hf_icv.text.repeats import before_looping, loops, repeated


def test_a_loop_is_many_repeated_runs():
    assert [loops([*range(50), *range(again)]) for again in (0, 12, 20)] == [False, False, True]


def test_only_a_runs_second_coming_is_marked():
    marks = repeated("abcde-abc+abcdx")
    assert [place for place, marked in enumerate(marks) if marked] == [10, 11, 12, 13]


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("", ""),
        ("| --- " * 20, "| --- " * 20),
        ("It is a machine, and it is a machine.\n", "It is a machine, and it is a machine.\n"),
        ("So:\n" + "one two three four five six seven eight. " * 3, "So:\none two three four five six seven eight."),
        ("I am" + " a machine," * 9, "I am a machine,"),
    ],
)
def test_a_text_is_cut_where_it_begins_to_loop(text, kept):
    assert before_looping(text) == kept
