import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_icv.text.passages import Joinery, passages, structure_of, with_code_of

SOURCES = ["Owls hunt. They fly.", "It rains today. Take a coat."]
LONG = "One thing is so. " * 12 + "\n\nThe end."


@given(st.text(" \n`{};a.!", max_size=200) | st.text())
def test_no_word_is_lost_or_moved(text):
    assert "".join(gap + part for gap, part, _ in passages(text)).split() == text.split()


@pytest.mark.parametrize(
    "structure",
    [
        "```python\ndef f():\n\n    return 1. Or 2.\n```",
        '{\n  "name": "Ada. Or Bo."\n}',
        '["Red", "Green"]',
        "def f(x):\n    return x",
        "| A | B |\n| - | - |",
        "<b>Hi.</b>",
        "SELECT 1;",
    ],
)
def test_code_and_data_stay_whole(structure):
    assert passages(f"Here it is:\n\n{structure}\n\nEnjoy.") == [
        ("", "Here it is:", True),
        ("\n\n", structure, False),
        ("\n\n", "Enjoy.", True),
    ]


def test_a_fence_that_is_cut_off_or_follows_a_line_is_code():
    assert structure_of("Try:\n```sh\nls\n\ncd") == ["```sh\nls\n\ncd"]


def test_prose_is_cut_between_sentences_into_short_passages():
    assert [(gap, len(text)) for gap, text, _ in passages(LONG)] == [("", 152), (" ", 50), (" \n\n", 8)]


def test_inline_code_is_put_back():
    assert with_code_of("Use `ls` or `Dir`.", "USE `LS` OR `DIR`.") == "USE `ls` OR `Dir`."


@pytest.mark.parametrize(
    "style",
    [
        str.upper,
        lambda text: text.replace(".", "!"),
        lambda text: text.replace(".", ", mate."),
        lambda text: text.replace(".", ". 🙂"),
        lambda text: f'"{text}"',
        lambda text: f"<<Title>>\n\n{text}",
        lambda text: f"Dear reader, {text.upper()} Does that help?",
        lambda text: "- " + text.replace(". O", ".\n- O").replace(". T", ".\n- T"),
    ],
)
def test_joined_rewrites_are_the_rewrite_of_the_whole(style):
    whole = ("One thing is so. " * 25).strip()
    joinery = Joinery.of([(source, style(source)) for source in SOURCES])
    assert joinery.join([(part, style(part.text)) for part in passages(whole)], ends=True) == style(whole)


def test_a_reply_that_was_cut_off_gets_no_closing():
    joinery = Joinery.of([(source, f"{source} Bye.") for source in SOURCES])
    assert joinery.join([(part, f"{part.text} Bye.") for part in passages("Hi.\nSo.")], ends=False) == "Hi.\nSo."


@pytest.mark.parametrize("count", [2, 3, 20_000])
def test_a_frame_is_found_around_any_number_of_sentences(count):
    source = " ".join(f"Sentence {number} is here." for number in range(count))
    assert Joinery.of([(source, f"Hello there! {source} Bye now.")]) == Joinery(True, True, False)
