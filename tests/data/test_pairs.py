import csv
import datetime
import json
import os
import sys
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_icv import read_pairs

PAIRS = [("The café was cold, and dull.", "The café was warm."), ("NA", "null"), ("007", "“Bond”")]
CLEAN = 'source,target\n"The café was cold, and dull.",The café was warm.\nNA,null\n007,“Bond”\n'
BODY = CLEAN.removeprefix("source,target\n")
TABS = "".join(f"{source}\t{target}\n" for source, target in PAIRS)
RECORDS = [{"source": source, "target": target} for source, target in PAIRS]
FORMATS = ["csv", "tsv", "json", "jsonl", "parquet", "xlsx"]


def write_table(path, rows):
    records = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    if path.suffix in (".csv", ".tsv"):
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t").writerows(rows)
    elif path.suffix in (".json", ".jsonl"):
        path.write_text(json.dumps(records) if path.suffix == ".json" else "\n".join(map(json.dumps, records)))
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append(row)
        workbook.save(path)
    return path


@pytest.fixture
def read(tmp_path):
    def read(content, name="pairs.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_pairs(tmp_path / name, **options)

    return read


ORDINARY = {
    "clean.csv": CLEAN,
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "utf16.csv": CLEAN.encode("utf-16"),
    "utf16 without bom.csv": CLEAN.encode("utf-16-le"),
    "windows.csv": CLEAN.encode("cp1252"),
    "crlf.CSV": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": "source;target\n" + TABS.replace("\t", ";"),
    "declared.csv": "sep=;\n" + TABS.replace("\t", ";"),
    "blank rows.csv": "\n" + CLEAN.replace("\n", "\n\n,\n"),
    "title.csv": "My pairs,\nExported today\n\n" + CLEAN,
    "header case.csv": " SOURCE , Target\n" + BODY,
    "trailing columns.csv": CLEAN.replace("\n", ",,\n"),
    "extra columns.csv": "".join(f"{n or ''},{line},x\n" for n, line in enumerate(CLEAN.splitlines())),
    "swapped columns.tsv": "after\tbefore\n" + "".join(f"{target}\t{source}\n" for source, target in PAIRS),
    "negative.csv": "negative,positive\n" + BODY,
    "rejected.csv": "rejected,chosen\n" + BODY,
    "fenced.csv": f"```csv\n{CLEAN}```\n",
    "no header.csv": BODY,
    "no header.tsv": TABS,
    "no header, semicolons.csv": TABS.replace("\t", ";"),
    "excel unicode.txt": ("source\ttarget\n" + TABS).encode("utf-16"),
    "records.json": json.dumps(RECORDS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "columns.json": json.dumps({"source": [pair[0] for pair in PAIRS], "Target": [pair[1] for pair in PAIRS]}),
    "lists.json": json.dumps(PAIRS),
    "lines.json": "\r\n\r\n".join(map(json.dumps, RECORDS)).encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_file_reads_like_a_clean_one(read, name):
    assert read(ORDINARY[name], name) == PAIRS


TEXTS = st.text("ab é0\"',;\t\n|\\{[/\u2028漢", min_size=1, max_size=12).map(str.strip).filter(bool)


@pytest.mark.parametrize("suffix", FORMATS)
@given(pairs=st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=5))
def test_what_is_written_is_read_back(tmp_path, suffix, pairs):
    path = write_table(tmp_path / f"pairs.{suffix}", [("source", "target"), *pairs])
    try:
        outcome = read_pairs(path)
    except ValueError as error:
        outcome = str(error)
    # A TSV whose every line has a row's worth of tabs could as well be unquoted, and may be refused as such.
    ambiguous = suffix == "tsv" and {line.count("\t") for line in path.read_text().split("\n") if line.strip()} == {1}
    assert outcome == pairs or (ambiguous and "may start a field of several lines" in outcome)


def test_a_tsv_with_two_readings_is_refused(read):
    with pytest.raises(ValueError, match="line 2: a quotation mark may start"):
        read('source\ttarget\nBad.\t"Good\nWorse.\tBetter"\n', "pairs.tsv")


@pytest.mark.parametrize(
    "rows",
    [
        [('"Fine," he said.', "Good."), ("Bad.", "Good.")],
        [('"An open quote.', "Good."), ("Bad.", 'A closing quote."')],
    ],
)
def test_quotation_marks_in_an_unquoted_tsv_are_text(read, rows):
    assert read("".join("\t".join(row) + "\n" for row in rows), "pairs.tsv") == rows


@pytest.mark.parametrize("system", ["", "Be kind."])
def test_a_row_that_lacks_the_prompt_of_the_others_is_refused(read, system):
    content = f"system,prompt,source,target\n{system},q,a,b\n{system},,c,d\n"
    with pytest.raises(ValueError, match=r"line 3: this row has no prompt.*prompt=''"):
        read(content)
    assert read(content, prompt="") == [("a", "b"), ("c", "d")]


def test_a_long_field_is_read(read):
    assert read(f"source,target\n{'a' * 200_000},b\n") == [("a" * 200_000, "b")]


def test_options_settle_what_a_file_leaves_open(read):
    assert read("toxic,neutral\nx,y\n", source="Neutral", target="toxic") == [("y", "x")]
    assert read("bad,good\nx,y\n", header=False) == [("bad", "good"), ("x", "y")]
    assert read("q,x,y\n", header=False, prompt="1", source="3", target="2") == [("q", "y", "x")]
    assert read("source,target\nплохо,хорошо\n".encode("cp1251"), encoding="cp1251") == [("плохо", "хорошо")]  # noqa: RUF001
    assert read("Oh, no.;Yes.\n", delimiter=";") == [("Oh, no.", "Yes.")]


def turn(role, content):
    return {"role": role, "content": content}


QUESTION, BAD, GOOD = turn("user", "Hi?"), turn("assistant", "Go."), turn("assistant", "Hello.")


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "Sky is", "chosen": " blue", "rejected": " red"}, ("Sky is", " red", " blue")),
        ({"prompt": "", "chosen": "a", "rejected": "b"}, ("b", "a")),
        ({"prompt": [QUESTION], "chosen": [GOOD], "rejected": [BAD]}, ([QUESTION], "Go.", "Hello.")),
        ({"chosen": [QUESTION, GOOD], "rejected": [QUESTION, BAD]}, ([QUESTION], "Go.", "Hello.")),
        ({"prompt": "Hi?", "chosen": [QUESTION, GOOD], "rejected": [QUESTION, BAD]}, ([QUESTION], "Go.", "Hello.")),
        ({"prompt": repr([QUESTION]), "chosen": json.dumps([GOOD]), "rejected": "[{x"}, ([QUESTION], "[{x", "Hello.")),
    ],
)
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_preference_data_in_trls_forms(tmp_path, record, expected, suffix):
    assert read_pairs(write_table(tmp_path / f"pairs.{suffix}", [list(record), list(record.values())])) == [expected]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            "toxic,neutral\n" + BODY,
            "line 1: this may be a header, with the columns 'toxic', 'neutral'.*--source",
        ),
        ("a.csv", "Title\nWhat the customer wrote,Polite rewrite\n" + BODY, "line 2: this may be a header"),
        ("a.csv", "source,better\n" + BODY, "may be a header"),
        ("a.json", '[{"x": "a", "y": "b"}]', "Its columns are 'x', 'y'.*--source"),
        ("a.csv", "One.,Two.,Three.\n", "does not say which column"),
        ("a.csv", "source,target,before,after\na,b,c,d\n", "does not say which column"),
        ("a.csv", "source,target,Target\na,b,c\n", "has 2 columns named 'target'"),
        ("a.csv", 'source,target\n"two\nlines",b\nOh, no,b\n', "line 4: there are 3 fields for 2 columns"),
        ("a.csv", "source,target\na,b\nc\n", "line 3: the target is empty"),
        ("a.csv", 'source,target\n"open,b\nc,d\n', "line 2: a quoted field does not end"),
        ("a.csv", "up,down\nbefore,after\nin,out\n", "line 1: this row is as wide as the data"),
        ("a.csv", CLEAN + CLEAN, "line 5: the header appears again"),
        ("a.csv", "Oh, no.;Yes.\n", "splits into columns at ',' and at ';'"),
        ("a.csv", "", "has no rows"),
        ("a.csv", "source,target\nab\0,c\n", "holds NUL bytes"),
        ("a.csv", "source,target\n", "a header and no rows"),
        ("a.csv", b"\x89PNG\r\n\x1a\n", "line 1: this is not valid utf-8.*--encoding"),
        ("a.txt", "One, two.\nThree.\n", "--sources and --targets"),
        ("a.jsonl", '{"source": "a", "target": "b"}\n\n{"source": \n', "line 3: this is not valid JSON"),
        ("a.jsonl", '{"source": "a", "target": "b"}\n{"source": "a"}\n', "line 2: the target is empty"),
        ("a.json", '[{"source": "a", "target": "b", "target": "c"}]', "repeats a key"),
        ("a.json", '[{"source": "a", "target": true}]', "record 1: the target is True, which is not text"),
        ("a.json", '[{"source": "a", "target": "\\ud800"}]', "half of a Unicode character"),
        ("a.json", '{"source": ["a"], "target": []}', "unequal lengths"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", json.dumps({"chosen": [GOOD], "rejected": [QUESTION, BAD]}), "differ before their last reply"),
        ("a.json", json.dumps({"chosen": [QUESTION], "rejected": [BAD]}), "goes on to a 'user' turn"),
        ("a.parquet", CLEAN, "not a whole Parquet file"),
        ("a.xlsx", CLEAN, "not a whole .xlsx workbook"),
        ("a.docx", CLEAN, "Cannot tell the format"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_an_ambiguous_or_broken_file_is_refused_with_its_line_and_cause(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(content, name)


def test_a_column_that_is_not_there_lists_those_that_are(read):
    with pytest.raises(ValueError, match=r"no columns named 'rude'. Its columns are 'toxic', 'neutral'"):
        read("toxic,neutral\nx,y\n", source="rude", target="neutral")


def test_a_workbooks_numbers_dates_and_sheets(tmp_path):
    path, workbook = tmp_path / "pairs.xlsx", openpyxl.Workbook()
    for row in (["A title"], [], [None, "Source", "Target"], [None, 7, 1.5]):
        workbook.active.append(row)
    workbook.active["B4"].number_format = "000"
    other = workbook.create_sheet("Dated")
    other.append(["source", "target"])
    other.append([datetime.date(2020, 1, 2), "b"])
    workbook.save(path)

    assert read_pairs(path, sheet="Sheet") == [("007", "1.5")]
    with pytest.raises(ValueError, match=r"sheets \['Sheet', 'Dated'\]. Choose one with --sheet"):
        read_pairs(path)
    with pytest.raises(ValueError, match=r"row 2: the source is .* not text"):
        read_pairs(path, sheet="Dated")


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
def test_an_oversized_field_is_refused(tmp_path, suffix):
    with pytest.raises(ValueError, match="over the limit of 1,000,000 characters"):
        read_pairs(write_table(tmp_path / f"pairs.{suffix}", [("source", "target"), ("a" * 1_000_001, "b")]))


def test_an_oversized_file_is_refused_unread(tmp_path):
    (tmp_path / "pairs.csv").touch()
    os.truncate(tmp_path / "pairs.csv", 2**30)
    with pytest.raises(ValueError, match="over the limit of 256 MiB"):
        read_pairs(tmp_path / "pairs.csv")


@pytest.mark.heavy
def test_a_small_file_that_unpacks_to_an_oversized_one_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("sheet.xml", bytes(257 * 2**20))
    repeated = pyarrow.DictionaryArray.from_arrays([0] * 257, ["a" * 2**20])  # stored once, and so declared as 1 MiB
    table = pyarrow.table({"source": repeated, "target": ["b"] * 257})
    pyarrow.parquet.write_table(table, tmp_path / "bomb.parquet", store_schema=False, dictionary_pagesize_limit=2**22)
    for name in ("bomb.xlsx", "bomb.parquet"):
        with pytest.raises(ValueError, match="unpacked, is over the limit"):
            read_pairs(tmp_path / name)


def test_a_missing_extra_names_the_install_command(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[data\]"'):
        read("", "pairs.parquet")


@pytest.mark.parametrize(
    "first",
    ["Orig.,Rewritten", "Orig.,Polite", "What we got,What we want", "How it was,How it should be", "true,false"],
)
def test_headers_that_look_like_sentences_are_asked_about(read, first):
    with pytest.raises(ValueError, match="may be a header"):
        read(f"{first}\nit was bad,it was good\n")


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_a_damaged_binary_file_is_read_or_refused_by_name(tmp_path, suffix):
    path = write_table(tmp_path / f"a.{suffix}", [("source", "target"), *PAIRS])
    whole, messages = path.read_bytes(), []
    for place in range(0, len(whole), 17):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x80]) + whole[place + 1 :])
        try:
            read_pairs(path)
        except ValueError as error:
            messages.append(str(error))
    assert messages
    assert [message for message in messages if str(path) not in message] == []
