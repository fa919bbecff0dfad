"""The shapes in which people publish data: the manual's table, and each shape's harder cases."""

import json
import re

import datasets
import numpy
import openpyxl
import pandas
import pytest

from hf_icv import read_pairs, read_statements
from hf_icv.data import shapes
from hf_icv.data.files import open_grid
from tests.support.hub import ROOT

MANUAL = (ROOT / "docs/file-formats.md").read_text()
TABLE = re.findall(r"^\| (.*?) \| `(\.\w+)` \| `(.*)` \| (.*) \|$", MANUAL, re.M)


def turn(role, content):
    return {"role": role, "content": content}


SYSTEM, HI = turn("system", "Be kind."), turn("user", "Hi?")
BAD, GOOD = turn("assistant", "Go."), turn("assistant", "Hello.")
EARLIER = [turn("user", "A?"), turn("assistant", "B.")]
REPLIES = {"rejected": "Go.", "chosen": "Hello."}


def shown(text):
    if isinstance(text, list):
        said = (each["content"] or f"calls {each['tool_calls'][0]['function']['name']}" for each in text)
        return " ⏎ ".join(f"{each['role']}: {words}" for each, words in zip(text, said, strict=True))
    return text if isinstance(text, str) else " ".join(text)


@pytest.mark.parametrize(("shape", "suffix", "example", "meaning"), TABLE, ids=[row[0][:30] for row in TABLE])
def test_each_example_in_the_manual(file, shape, suffix, example, meaning):
    path = file(example.replace("⏎", "\n").replace("⇥", "\t").replace("\\|", "|"), f"data{suffix}")
    if "→" in meaning:
        ((*prompt, source, target),) = read_pairs(path)
        turns = [turn("user", *prompt)] if prompt and isinstance(prompt[0], str) else next(iter(prompt), [])
        parts = [*(shown([each]) for each in turns), f"{source} → {target}"]
    else:
        rows = zip(*read_statements(path), strict=True)
        parts = [f"{shown(text)} = {label}" for text, label in rows]
    assert " ⏎ ".join(parts).replace("\n", "⏎") == meaning


def test_no_row_of_the_manuals_table_goes_untested():
    assert len(TABLE) == MANUAL.partition("## Columns")[0].count("\n| ") - 1 > 20


@pytest.mark.parametrize("shape", shapes.PAIRS + shapes.LONGER_PAIRS, ids=lambda shape: shape[1])
def test_each_known_pair_of_names_keeps_its_prompt_whether_named_or_not(file, shape):
    source, target = shape
    path = file(f"Question,{target.replace(' ', '_')},{source.upper()}\nHi?,Hello.,Go.\n", "a.csv")
    assert read_pairs(path) == read_pairs(path, source=source, target=target) == [("Hi?", "Go.", "Hello.")]


@pytest.mark.parametrize(
    ("record", "options", "prompt"),
    [
        ({"system": "", "history": [], "instruction": "Hi?", "input": ""}, {}, "Hi?"),
        ({"instruction": "Hi?", "question": "Hi?"}, {}, "Hi?"),
        ({"system": "Be kind.", "q": "Hi?"}, {"prompt": "q"}, [SYSTEM, HI]),
        ({"system": "Be kind.", "prompt": [SYSTEM, HI]}, {}, [SYSTEM, HI]),
        ({"system": "Be kind.", "history": EARLIER, "prompt": "Hi?"}, {}, [SYSTEM, *EARLIER, HI]),
        ({"history": [["Hi?", "B."]], "prompt": "Hi?"}, {}, [HI, EARLIER[1], HI]),
        ({"history": '[["A?", "B."]]', "prompt": "Hi?"}, {}, [*EARLIER, HI]),
        ({"history": "[]", "prompt": "Hi?"}, {}, "Hi?"),
        ({"messages": [HI, GOOD]}, {}, [HI]),
        ({"messages": [{"from": " Human:", "value": "Hi?"}]}, {}, [HI]),
        ({"prompt": "Hi?", "messages": [HI, GOOD], "chosen": [HI, GOOD], "rejected": [HI, BAD]}, {}, [HI]),
        ({"system": "Be kind.", "chosen": [HI, GOOD], "rejected": [HI, BAD]}, {}, [SYSTEM, HI]),
        ({"prompt": "Hi?", "chosen": [GOOD], "rejected": BAD}, {}, "Hi?"),
        ({"prompt": "\n\nHuman: A?\n\nAssistant: B.\n\nHuman: Hi?\n\nAssistant:"}, {}, [*EARLIER, HI]),
        ({"prompt": "User: A?\nAssistant: B."}, {}, "User: A?\nAssistant: B."),
        (
            {"chosen": "### Human: Hi?\n### Assistant: Hello.", "rejected": "### Human: Hi?\n### Assistant: Go."},
            {},
            [HI],
        ),
        ({"prompt": [{"role": "user", "parts": [{"text": "H"}, {"text": "i?"}]}]}, {}, [HI]),
        ({"prompt": "Hi?", "chosen": {"text": "Hello."}, "rejected": {"text": "Go.", "score": 1}}, {}, "Hi?"),
        ({"question": "Hi?"}, {"prompt": ""}, None),
        ({"history": [["A?", "Go."]], "prompt": "Hi?"}, {}, [EARLIER[0], BAD, HI]),
        ({"history": "[('A?', 'B.')]", "prompt": "Hi?"}, {}, [*EARLIER, HI]),
        ({"messages": [HI, GOOD], "prompt": "Hi?"}, {}, [HI]),
        ({"messages": [HI, EARLIER[1]], "chosen": [HI, GOOD], "rejected": [HI, BAD]}, {}, [HI]),
        ({"input": {"system": "Be kind.", "messages": [HI]}}, {}, [SYSTEM, HI]),
    ],
)
def test_a_prompt_is_put_together_from_its_parts_and_each_counts_once(file, record, options, prompt):
    assert read_pairs(file([REPLIES | record]), **options) == [(*[prompt] * bool(prompt), "Go.", "Hello.")]


@pytest.mark.parametrize(
    "pair",
    [
        ("Human: hi\nAssistant: yo", "Human: Good day.\nAssistant: Good day."),
        ('{"answer": "no"}', '{"question": "Hi?", "answer": "yes"}'),
        ('{"role": "admin", "value": "Bob"}', '{"from": "Bob", "content": "hi"}'),
        ("[[1, 2]]", '[["a", "b"]]'),
    ],
)
def test_texts_that_only_look_like_chats_stay_texts(file, pair):
    assert read_pairs(file([dict(zip(REPLIES, pair, strict=True))])) == [pair]


def test_what_numpy_prints_is_read_back(tmp_path):
    tricky = 'It\'s "array(x)" } {, dtype=object\nsecond line'
    parts = numpy.array([{"type": "text", "text": tricky}], dtype=object)
    prompt = numpy.array([turn("system", "A"), turn("user", parts)], dtype=object)
    pandas.DataFrame([REPLIES | {"prompt": prompt}]).to_csv(tmp_path / "a.csv")
    assert read_pairs(tmp_path / "a.csv") == [([turn("system", "A"), turn("user", tricky)], "Go.", "Hello.")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            [REPLIES | {"prompt": [turn("user", [{"type": "image"}])]}],
            "record 1: the prompt has a message with 'image'",
        ),
        ([REPLIES | {"history": [1, 2]}], "the history is a list, but not of chat messages"),
        ([REPLIES | {"chosen": {"score": 1}}], r"the target is a record of \['score'\]"),
        ([{"chosen": {"prompt": "A?", "text": "x"}, "rejected": {"prompt": "B?", "text": "y"}}], "share one prompt"),
        ({"dev": [REPLIES], "test": [REPLIES]}, r"splits \['dev', 'test'\]. Choose one with --split"),
        ({"classes": ["sad", "glad"], "data": [["a", "b"]]}, "Its columns are 'sad', 'glad'.*--prompt"),
        ({"chosen": ["a", "b"], "rejected": ["c", "d"], "prompt": ["q"]}, "unequal lengths"),
    ],
)
def test_what_cannot_be_made_a_pair_is_named(file, content, message):
    with pytest.raises(ValueError, match=message):
        read_pairs(file(content))


def test_an_objects_splits_and_settings(file):
    columns = {"rejected": ["Go."], "chosen": ["Hello."]}
    assert read_pairs(file({"train": [], "dev": [REPLIES]}), split="dev") == [("Go.", "Hello.")]
    assert read_pairs(file({"train": columns, "test": columns})) == [("Go.", "Hello.")]
    assert read_pairs(file(columns | {"layers": [1, 2, 3], "instruction": "Hi?"})) == [("Hi?", "Go.", "Hello.")]
    assert read_pairs(file({"question": "Hi?", "data": [REPLIES]})) == [("Hi?", "Go.", "Hello.")]
    assert read_pairs(file(pandas.DataFrame(columns).to_json())) == [("Go.", "Hello.")]
    assert read_pairs(file(REPLIES | {"tags": ["a", "b"]})) == [("Go.", "Hello.")]


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("suffix", ["csv", "xlsx", "json"])
def test_pandas_numbers_are_no_data(tmp_path, suffix, index):
    def saved(rows):
        frame, path = pandas.DataFrame(rows), tmp_path / f"a.{suffix}"
        if suffix == "json":
            frame.to_json(path, orient="split" if index else "records")
        else:
            (frame.to_csv if suffix == "csv" else frame.to_excel)(path, index=index)
        return path

    assert read_pairs(saved([("Go.", "Hello.")])) == [("Go.", "Hello.")]
    assert read_statements(saved([("A.", 1), ("B.", 0)])) == (["A.", "B."], [1, 0])


def test_numbers_throughout_are_data(file):
    assert read_pairs(file("0,1\n1,2\n", "a.csv"), header=False) == [("0", "1"), ("1", "2")]
    assert read_statements(file("0,1\n1,0\n", "a.csv")) == (["0", "1"], [1, 0])


def test_a_markdown_table_as_a_chat_writes_it(file):
    table = '| **Before** | **After** |\n|:--|--:|\n| a \\| b | "c |\n'
    assert read_pairs(file(table, "a.txt")) == [("a | b", '"c')]
    for name in ("a.md", "a.csv"):
        assert read_pairs(file(f"Here you are:\n\n```\n{table}```\n\nEnjoy!", name)) == [("a | b", '"c')]


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("a.md", "source | target\n---|---\na | b\n\n| d | e |\n", 5),
        ("a.md", "source | target\n---|---\na | b\nc\n", 4),
        ("a.txt", "Ice is cold.\n\nx | y\n---|---\na | b\n", 1),
    ],
)
def test_a_line_beside_a_markdown_table_that_may_be_a_row_is_refused(file, name, content, line):
    with pytest.raises(ValueError, match=f"line {line}: this may be a row apart from the table"):
        read_pairs(file(content, name))


def test_a_markdown_table_within_a_field_is_text(file):
    reply = "Here:\nsource | target\n---|---\na | b\nDone."
    assert read_pairs(file(f'source,target\nNo.,"{reply}"\n', "a.csv")) == [("No.", reply)]


@pytest.mark.parametrize(
    ("true", "false"),
    [("SUPPORTS", "REFUTES"), ("Correct", "incorrect"), ("T", "F"), ("True.", "No!"), ("+1", "-1"), ("✓", "✗")],
)
def test_labels_in_other_words(file, true, false):
    for header, name in (("claim,label\n", "a.csv"), ("", "a.csv")):
        assert read_statements(file(f"{header}It is.,{true}\nIt is not.,{false}\n", name))[1] == [1, 0]


@pytest.mark.parametrize("third", ["NOT ENOUGH INFO", "Neither", "unknown", "?", "n/a"])
def test_a_value_that_says_unknown_is_unlabelled(file, third):
    assert read_statements(file(f"claim,label\nA.,1\nB.,{third}\nC.,0\n", "a.csv"))[1] == [1, None, 0]


@pytest.mark.parametrize(
    "labels",
    [("true", "nope"), ("true", "false", "ture"), ("0", "1", "2"), ("0", "1", "-1"), ("positive", "neutral")],
)
def test_a_value_that_may_be_a_typo_or_a_class_is_refused(file, labels):
    path = file([{"text": "A.", "label": label} for label in labels])
    with pytest.raises(ValueError, match=f"record {len(labels)}: the label '{labels[-1]}' is not 1/0.*label=''"):
        read_statements(path)
    assert read_statements(path, label="")[1] == [None] * len(labels)


@pytest.mark.parametrize(
    ("read", "content"),
    [
        (read_pairs, "What did the customer write?,How should it have been put?\nGo away.,Please come later.\n"),
        (read_pairs, "Where is my order?,Could you find my order?\nGo.,Hello.\n"),
        (read_statements, "Facts about rivers\nA.,1\nB.,0\n"),
        (read_statements, "What is being claimed?,Is it true?\nA.,1\nB.,0\n"),
        (read_statements, "Which fact are we checking today?,Does it hold?\nA.,SUPPORTS\n"),
    ],
)
def test_a_header_of_questions_is_not_taken_for_data(file, read, content):
    with pytest.raises(ValueError, match="line 1: this may be a header"):
        read(file(content, "a.csv"))


def test_questions_may_be_data(file):
    asked = "Where is my order?,Could you find my order?\n"
    assert len(read_pairs(file(asked * 2, "a.csv"))) == 2


def test_sentences_with_no_full_stop_may_be_data(file):
    assert len(read_pairs(file("the soup was cold,the soup was hot\nslow service,quick service\n", "a.csv"))) == 2


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "xlsx", "parquet"])
def test_an_lfs_pointer_is_named(file, suffix):
    with pytest.raises(ValueError, match=r"Git LFS pointer.*git lfs pull"):
        read_statements(file("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n", f"a.{suffix}"))


@pytest.mark.parametrize(("cell", "cause"), [("#REF!", "spreadsheet's error #REF!"), ("=1>0", "no stored value")])
def test_a_failed_cell_matters_only_in_a_column_that_is_used(tmp_path, cell, cause):
    workbook = openpyxl.Workbook()
    for row in (["source", "target", "label"], ["a", "b", cell]):
        workbook.active.append(row)
    workbook.save(path := tmp_path / "a.xlsx")
    assert read_pairs(path) == [("a", "b")]
    with pytest.raises(ValueError, match=f"row 2: the target .*{cause}"):
        read_pairs(path, source="source", target="label")
    with pytest.raises(ValueError, match=f"row 2: the label .*{cause}"):
        read_statements(path, text="source")


def test_an_error_that_a_spreadsheet_exported_is_refused_too(file):
    with pytest.raises(ValueError, match=r"line 2: the target is the spreadsheet's error #NAME\?"):
        read_pairs(file("source,target\na,#NAME?\n", "a.csv"))


def test_records_with_keys_of_their_own_cost_no_more_than_they_hold(file):
    path = file("\n".join(json.dumps(REPLIES | {f"key {n}": n}) for n in range(500)), "a.jsonl")
    assert sum(len(row.filled) for row in open_grid(path, bool, {}).rows) == 1500
    assert read_pairs(path) == [("Go.", "Hello.")] * 500


def test_identifiers_are_no_prompt(file):
    pairs = read_pairs(file("conversation,system,prompt,chosen,rejected\n17,gpt-3.5,Hi?,Hello.,Go.\n", "a.csv"))
    assert pairs == [("Hi?", "Go.", "Hello.")]


def test_transcripts_may_not_go_on_after_they_part(file):
    record = {name: f"Human: Hi?\n\nAssistant: {text}" for name, text in REPLIES.items()}
    record["chosen"] += "\nSystem: Linux"
    assert read_pairs(file([record])) == [([HI], "Go.", "Hello.\nSystem: Linux")]
    record["chosen"] += "\n\nHuman: Thanks.\n\nAssistant: Bye."
    with pytest.raises(ValueError, match="record 1: the target goes on to a 'user' turn"):
        read_pairs(file([record]))


def test_lines_that_may_end_in_decimals_are_asked_about(file):
    path = file("It was 2,1\nIt is 1,0\n", "a.txt")
    with pytest.raises(ValueError, match=r"in labels, or in decimals.*delimiter="):
        read_statements(path)
    assert read_statements(path, delimiter=",") == (["It was 2", "It is 1"], [1, 0])
    assert read_statements(path, delimiter="\t") == (["It was 2,1", "It is 1,0"], [None, None])


def test_a_data_sets_class_names_count(tmp_path):
    data = datasets.Dataset.from_dict({"text": ["A.", "B.", "C."], "label": [0, 1, -1]})
    data.cast_column("label", datasets.ClassLabel(names=["true", "false"])).to_parquet(tmp_path / "a.parquet")
    assert read_statements(tmp_path / "a.parquet")[1] == [1, 0, None]
