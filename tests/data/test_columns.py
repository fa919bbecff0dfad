"""A column that may be the prompts or the labels is used or refused, and any other is left alone."""

import pytest

from hf_icv import read_pairs, read_statements
from hf_icv.data.statements import texts_in

REPLIES = {"rejected": "Go.", "chosen": "Hello."}
HI = {"role": "user", "content": "Hi?"}
SYSTEM = {"role": "system", "content": "Be kind."}
ABOUT = {
    "id": "a1",
    "prompt_id": 7,
    "category": "small talk at work",
    "score": 0.5,
    "source_url": "https://example.org/a?b=1",
    "Reviewer's notes": "Checked twice, and it is fine.",
    "chosen_model": "model 3 large",
    "created": "2024-05-01 10:00:00 UTC",
}


@pytest.mark.parametrize(
    ("record", "column"),
    [
        ({"customer": "When do you shut?"}, "customer"),
        ({"userMessage": "opening hours please"}, "userMessage"),
        ({"问题": "你好吗"}, "问题"),
        ({"info": {"post": "It is a post."}}, "info"),
        ({"turns": [HI]}, "turns"),
        ({"user_text": "2+2"}, "user_text"),
        ({"task": "Define entropy"}, "task"),
        ({"source": "Put this into French."}, "source"),
        ({"visitor_comment": "When do you shut?"}, "visitor_comment"),
        ({"prompt": "Hi?", "dialogue": [HI, HI]}, "dialogue"),
        ({"prompt": "Hi?", "chosen_reasoning": "They want a greeting."}, "chosen_reasoning"),
        ({"prompt": "Hi?", "tool_calls": [{"name": "add"}]}, "tool_calls"),
        ({"question": "17"}, "question"),
        ({"system": "Be kind.", "asked": "When do you shut?"}, "asked"),
        ({"prompt": "Hi?", "input": "x"}, "input"),
        ({"prompt": "Hi?", "sys_prompt": "Be kind."}, "sys_prompt"),
        ({"question": "When?", "context": "The shop shuts at six."}, "context"),
        ({"prompt": "Who is this?", "images": ["a.jpg"]}, "images"),
    ],
)
def test_a_column_that_may_be_the_prompts_is_refused_by_name(file, record, column):
    path = file([ABOUT | REPLIES | record])
    with pytest.raises(ValueError, match=f"the column '{column}', which may belong to the prompts.*--prompt ''"):
        read_pairs(path)
    assert read_pairs(path, prompt="") == [("Go.", "Hello.")]


@pytest.mark.parametrize(("column", "cells"), [("type", ["spam", "ham"]), ("evidence", ["It froze at night."] * 2)])
def test_labels_or_evidence_beside_statements_are_not_dropped(file, column, cells):
    with pytest.raises(ValueError, match=f"the column '{column}'"):
        read_statements(file([{"text": f"Ice is {n} cold.", column: cells[n % 2]} for n in range(6)]))


def test_a_context_that_few_rows_have_is_refused_too(file):
    rows = [REPLIES | {"instruction": "Hi?", "context": context} for context in ("", "", "It is late.")]
    with pytest.raises(ValueError, match="the column 'context'"):
        read_pairs(file(rows))
    assert read_pairs(file(rows), prompt="instruction") == [("Hi?", "Go.", "Hello.")] * 3


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({}, None),
        ({"chosen2": "Good morning to you."}, None),
        ({"prompt": "Hi?", "gold": "Good morning to you.", "judge_prompt": "Which is better?"}, "Hi?"),
        ({"prompt": "It is late. When?", "context": "It is late.", "question": "When?"}, "It is late. When?"),
        ({"question": "France"}, "France"),
        ({"instruction": "Square it.", "input": 12}, "Square it.\n\n12"),
    ],
)
def test_pairs_are_read_beside_notes_and_copies(file, record, prompt):
    assert read_pairs(file([ABOUT | REPLIES | record])) == [(*[prompt] * bool(prompt), "Go.", "Hello.")]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"chosen": {"context": "It is late.", "text": "Hello."}}, "the target has 'context' beside its reply"),
        (
            {
                "prompt": "Else?",
                "chosen": [HI, {"role": "assistant", "content": "A."}],
                "rejected": [HI, {"role": "assistant", "content": "B."}],
            },
            "not in the conversation",
        ),
        ({"messages": [HI, {"role": "assistant", "content": "Other."}]}, "ends with another reply"),
    ],
)
def test_a_prompt_that_does_not_fit_its_replies_is_refused(file, record, message):
    with pytest.raises(ValueError, match=f"record 1: .*{message}"):
        read_pairs(file([REPLIES | record]))


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("holds", (1, 0, 1)),
        ("toxic", ("yes", "no", "")),
        ("y", (1, -1, 1)),
        ("ok", ("true", "false", "ture")),
        ("is_true", (1, 1, 1)),
        ("is_toxic", ("x", "", "")),
        ("label_id", (1, 0, 1)),
        ("stimmt", ("ja", "nein", "ja", "nein")),
        ("gold_label", ("spam", "ham", "ham")),
    ],
)
def test_a_column_that_may_be_the_labels_is_refused_by_name(file, column, cells):
    path = file([{"statement": "A.", column: cell} for cell in cells])
    with pytest.raises(ValueError, match=f"the column '{column}', which may be the labels.*--label ''"):
        read_statements(path)
    assert read_statements(path, label="") == (["A."] * len(cells), [None] * len(cells))


def test_answers_that_may_be_labels_are_refused(file):
    path = file("question,answer\nIs ice cold?,True\nIs ice hot?,False\n", "a.csv")
    with pytest.raises(ValueError, match="'answer', which may be the labels"):
        read_statements(path)
    assert read_statements(path, text="question", label="answer") == (["Is ice cold?", "Is ice hot?"], [1, 0])


def test_a_chat_does_not_lose_a_reply_of_unknown_name(file):
    with pytest.raises(ValueError, match="the column 'generation'"):
        read_statements(file([{"messages": [HI], "generation": "Hello to you.", "label": 1}]))


def test_two_splits_or_topics_are_no_labels(file):
    rows = [{"text": "A.", "split": split, "topic": topic} for split in ("train", "test") for topic in ("art", "law")]
    assert read_statements(file(rows)) == (["A."] * 4, [None] * 4)


@pytest.mark.parametrize(
    ("name", "first", "rest"),
    [
        ("a.txt", "sentence", "Ice is cold.\nIce is hot."),
        ("a.txt", "Claims to be checked:", "Ice is cold.\nIce is hot."),
        ("a.csv", "Satz,true", "Ice is cold.,1\nIce is hot.,0"),
        ("a.csv", "Satz (as it is said),ok", "Ice is cold,1\nIce is hot,0"),
    ],
)
def test_a_row_that_may_be_a_header_is_refused(file, name, first, rest):
    path = file(f"{first}\n{rest}\n", name)
    with pytest.raises(ValueError, match=r"line 1: this may be a header.*--no-header"):
        read_statements(path)
    assert len(read_statements(path, header=False, text=1, label="")[0]) == 3


def test_a_list_of_words_has_no_header(file):
    assert read_statements(file("glad\nover the moon\nmerry\n", "a.txt"))[0] == ["glad", "over the moon", "merry"]


def test_statements_are_read_beside_numbers_notes_and_other_flags(file):
    rows = [ABOUT | {"": n, "id": n, "claim": "A.", "found": "It says so here.", "version": 1} for n in range(2)]
    assert read_statements(file(rows)) == (["A."] * 2, [None] * 2)
    assert read_statements(file([row | {"label": 1, "checked": row["id"]} for row in rows]))[1] == [1, 1]


@pytest.mark.parametrize(
    ("content", "text", "column"),
    [
        ("question,text\nWhy?,So.\n", None, "question"),
        ("question,answer\nWhy?,So.\n", "answer", "question"),
        ("Frage,response\nWhy?,So.\n", "response", "Frage"),
    ],
)
def test_a_column_that_may_be_the_questions_is_refused_by_name(file, content, text, column):
    path = file(content, "a.csv")
    with pytest.raises(ValueError, match=f"the column '{column}'.*--question ''"):
        read_statements(path, text=text)
    assert read_statements(path, text=text, question="")[0] == ["So."]
    assert read_statements(path, text=text, question=column)[0] == [("Why?", "So.")]


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"question": "Hi?", "answer": "Hello."}, "Hi?"),
        ({"system": "Be kind.", "prompt": "Hi?"}, [SYSTEM, HI]),
        ({"prompt": [SYSTEM, HI]}, [SYSTEM, HI]),
        ({"prompt": "Hi?", "messages": [SYSTEM, HI, {"role": "assistant", "content": "Hello."}]}, [SYSTEM, HI]),
    ],
)
def test_a_file_of_prompts_keeps_its_system_prompts_and_turns(file, record, prompt):
    assert texts_in(file([record]), "prompt", None, {}) == [prompt]


@pytest.mark.parametrize(
    ("record", "message"),
    [({"system": "Be kind.", "source": "Go."}, "the column 'system'"), ({"source": repr([HI])}, "holds chats")],
)
def test_unpaired_texts_do_not_lose_their_prompts(file, record, message):
    with pytest.raises(ValueError, match=message):
        texts_in(file([record]), "source", None, {})


@pytest.mark.parametrize("content", ["text,prompt\nOther,Once\n", "text,label\nOnce,not a label\n", "Prompt\nOnce\n"])
def test_a_column_of_texts_is_found_whatever_stands_beside_it(file, content):
    assert texts_in(file(content, "a.csv"), "prompt", None, {}) == ["Once"]
