"""Bytes to text. The sentences are model-written."""
# ruff: noqa: RUF001

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_icv import read_pairs
from hf_icv.data.text import read_text

RUSSIAN = [("Чай остыл.", "Чай горячий и сладкий."), ("Поезд опять опоздал.", "Поезд пришёл вовремя.")]
JAPANESE = [("お茶が冷めてしまった。", "お茶は温かくて甘い。"), ("電車がまた遅れた。", "電車は時間どおりに来た。")]
POLISH = [("Herbata już wystygła.", "Herbata jest gorąca i słodka."), ("Pociąg się spóźnił.", "Pociąg przyjechał.")]
GERMAN = [("Der Tee ist scheußlich.", "Der Tee ist köstlich."), ("Der Zug kam zu spät.", "Der Zug war pünktlich.")]
SAVED = [
    ("cp1252", GERMAN),
    ("cp1252", [("Le thé était froid.", "Le thé était très bon.")]),
    ("cp1252", [("I don’t care.", "I’m glad to help.")]),
    ("cp1252", [("It costs £5.", "It is free.")]),
    ("cp1252", [("Bad.", "Good.")] * 20_000 + [("The café was cold.", "It’s warm.")]),
    *(
        ("cp1252", [("The plan failed badly.", "The plan worked perfectly.")] * 20 + [("It is bad.", word)])
        for word in ("a résumé", "Señor", "São Paulo", "20°C")
    ),
    ("mac-roman", GERMAN),
    ("cp850", GERMAN),
    ("cp1250", POLISH),
    ("iso8859-2", POLISH),
    *((encoding, RUSSIAN) for encoding in ("cp1251", "koi8-r", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
    *((encoding, JAPANESE) for encoding in ("shift_jis", "euc_jp", "utf-16")),
    ("gbk", [("茶已经凉了。", "茶又热又甜。"), ("火车又晚点了。", "火车准时到了。")]),
    ("big5", [("茶已經涼了。", "茶又熱又甜。"), ("火車又誤點了。", "火車準時到了。")]),
    ("cp949", [("차가 식었다.", "차가 따뜻하고 달다."), ("기차가 또 늦었다.", "기차가 제시간에 왔다.")]),
]


def save(folder, pairs, encoding):
    rows = [("source", "target"), *pairs]
    (folder / "a.csv").write_bytes("".join(f"{source},{target}\r\n" for source, target in rows).encode(encoding))
    return folder / "a.csv"


@pytest.mark.parametrize(("encoding", "pairs"), SAVED, ids=[encoding for encoding, _ in SAVED])
def test_a_small_file_is_read_in_the_encoding_that_it_was_saved_in(tmp_path, encoding, pairs):
    assert read_pairs(save(tmp_path, pairs, encoding)) == pairs


def test_a_named_encoding_overrules_the_one_that_is_found(tmp_path):
    path = save(tmp_path, RUSSIAN, "cp1251")
    assert read_pairs(path, encoding="koi8-r")[0][0] == "Чай остыл.".encode("cp1251").decode("koi8-r")
    with pytest.raises(ValueError, match="line 2: this is not valid utf-8"):
        read_pairs(path, encoding="utf-8")
    with pytest.raises(ValueError, match="'klingon' is not an encoding"):
        read_pairs(path, encoding="klingon")


ANY = st.characters(codec="utf-8", exclude_characters="\0\r\x1a\ufeff`")  # those are tidied or refused on purpose
LOOKALIKES = ["a +AGEAYgBj- b", "~{<:Ky2;S{#,~}", "\x1b[2J", "\x1b$B$3$s\x1b(B", "%PDF-1.4", "<meta charset='cp1251'>"]


@pytest.mark.heavy
@settings(max_examples=200)
@given(
    start=st.sampled_from(["", "# coding: cp1251\n", "a\x7fb", *LOOKALIKES]),
    plain_lines=st.sampled_from([0, 0, 1, 40, 30_000]),
    end=st.text(ANY, max_size=1) | st.text(ANY, max_size=30),
)
def test_valid_utf8_stays_utf8(tmp_path, start, plain_lines, end):
    text = start + "Go.,Hello.\n" * plain_lines + end
    (tmp_path / "a.txt").write_bytes(text.encode())
    assert read_text(tmp_path / "a.txt", None) == text
