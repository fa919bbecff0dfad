import pytest

from hf_icv import read_negations, read_statements


@pytest.fixture
def read(tmp_path):
    def read(content, name="statements.csv", **options):
        (tmp_path / name).write_text(content)
        return read_statements(tmp_path / name, **options)

    return read


@pytest.mark.parametrize("column", ["statement", "Text", " CLAIM"])
@pytest.mark.parametrize(
    ("true", "false"), [("1", "0"), ("1.0", "0.0"), ("TRUE", "false"), ("Yes", " no"), ('"1,0"', "0.0E+00")]
)
def test_names_and_labels_in_their_usual_spellings(read, column, true, false):
    assert read(f"id,{column},label\n1,NA,{true}\n2,B.,{false}\n3,C.,\n") == (["NA", "B.", "C."], [1, 0, None])


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", 'yes\n\nOne, "two"; 3\n', (["yes", 'One, "two"; 3'], [None, None])),
        ("a.csv", 'statement\n"One, two."\nA; b.\n', (["One, two.", "A; b."], [None, None])),
        ("a.csv", "Paris,1\nRome,\n", (["Paris", "Rome"], [1, None])),
        ("a.tsv", "A, b.\ttrue\nC.\tfalse\n", (["A, b.", "C."], [1, 0])),
        ("a.json", '["A.", "B."]', (["A.", "B."], [None, None])),
        (
            "a.jsonl",
            '{"text": 1.50, "label": true}\n{"text": "B.", "label": NaN}\n{"text": "C."}',
            (["1.50", "B.", "C."], [1, None, None]),
        ),
    ],
)
def test_other_forms(read, name, content, expected):
    assert read(content, name) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("statement,label\nA.,0\nB.,-1\n", "line 3: the label '-1' is not"),
        ("statement,label\nA.,0.5\n", "line 2: the label '0.5' is not"),
        ("statement,label\n,1\n", "line 2: the statement is empty"),
        ("statement\nOne, two.\n", "line 2: there are 2 fields for 1 columns"),
        ("sentence,truth\nA.,1\n", "may be a header, with the columns 'sentence', 'truth'.*--text"),
        ("claim,text\nA.,B.\n", "does not say which column"),
    ],
)
def test_a_broken_file_is_refused(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


@pytest.mark.parametrize("header", ["", "statement,label\n"])
def test_columns_go_by_number_with_or_without_a_header(read, header):
    assert read(f"{header}Paris is big.,1\nRome is new.,0\n", text=1, label="2") == (
        ["Paris is big.", "Rome is new."],
        [1, 0],
    )


def test_a_title_that_could_be_data_is_skipped_only_above_a_column_that_is_named(read):
    content = "Paris is big.\nText\nOslo is cold.\n"
    with pytest.raises(ValueError, match=r"line 1: this row is as wide as the data, but line 2.*header=False"):
        read(content)
    assert read(content, text="text") == (["Oslo is cold."], [None])


def test_a_title_that_is_narrower_than_the_header_is_skipped(read):
    assert read("Checked in May.\nstatement,label\nOslo is cold.,1\n") == (["Oslo is cold."], [1])


def test_a_list_of_lines_may_start_with_its_name(read):
    assert read("statement\nOslo is cold.\n", "a.txt") == (["Oslo is cold."], [None])


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", "question,answer,label\nWhy?,So.,1\n", {}),
        ("a.csv", "Quiz\n\nLabel;Response;Prompt\nyes;So.;Why?\n", {}),
        ("a.jsonl", '{"question": "Why?", "reply": "So.", "label": true}', {}),
        ("a.csv", "q,answer,label\nWhy?,So.,1\n", {"question": "q"}),
        ("a.csv", "q,a,ok\nWhy?,So.,1\n", {"question": "q", "text": "a", "label": "ok"}),
        ("a.csv", "Why?,So.,1\n", {"question": 1, "text": 2, "label": 3, "header": False}),
    ],
)
def test_questions_with_answers(read, name, content, options):
    assert read(content, name, **options) == ([("Why?", "So.")], [1])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("question,answer\n,So.\n", {}, "the question is empty"),
        ("question,answer,reply\nWhy?,So.,No.\n", {}, "does not say which column"),
        ("question,answer\nWhy?,So.\n", {"question": "answer"}, "both question and answer"),
    ],
)
def test_questions_that_cannot_be_read_are_named(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, **options)


@pytest.mark.parametrize(
    ("text", "negations", "groups"),
    [
        ("Statement,Negation,Group\nA is B.,A is not B.,1\nC is D., ,0\n", ["A is not B.", None], ["1", "0"]),
        ("statement,label,negated\nA is B.,1,affirmative\nC is not D.,0,negated\n", None, None),
        ("statement\nA is B.\nC is D.\n", None, None),
    ],
)
def test_negations_and_groups_come_from_their_columns(tmp_path, text, negations, groups):
    (path := tmp_path / "statements.csv").write_text(text)
    found = read_negations(path)
    assert (found["negations"], found["groups"]) == (negations, groups)
    assert (found["statements"], found["labels"]) == read_statements(path)
