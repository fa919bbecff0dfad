"""Every chat leaves the readers in OpenAI's form, whole, or is refused by name."""

import json

import pandas
import pytest

from hf_icv import read_pairs, read_statements


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(arguments, **fields):
    return {**fields, "type": "function", "function": {"name": "add", "arguments": arguments}}


NUMBERS = {"a": 2, "b": 0.5, "unit": "007"}
SCHEMA = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "number", "minimum": 0}}}}
TOOLS = [{"type": "function", "function": SCHEMA}]
ASK, SYSTEM, SUM = turn("user", "Sum?"), turn("system", "Be kind."), turn("assistant", "It is 2.5.")
CALLS, RESULT = turn("assistant", None, tool_calls=[call(NUMBERS)]), turn("tool", "2.5")
AGENT = [
    ASK,
    turn("assistant", None, tool_calls=[call(NUMBERS, id="1")], reasoning_content="Add them."),
    turn("tool", "2.5", tool_call_id="1", name="add"),
]
REPLIES = {"rejected": "Go.", "chosen": "Hello."}


def save(folder, records, suffix):
    frame, path = pandas.DataFrame(records), folder / f"a.{suffix}"
    if suffix == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        (frame.to_csv if suffix == "csv" else frame.to_parquet)(path)
    return path


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_tools_their_calls_and_thoughts_survive_with_their_numbers(tmp_path, suffix, rows):
    path = save(tmp_path, [REPLIES | {"prompt": AGENT, "tools": TOOLS}] * rows, suffix)
    assert read_pairs(path) == [([ASK | {"tools": TOOLS}, *AGENT[1:]], "Go.", "Hello.")] * rows


def test_parquet_does_not_lend_one_call_the_arguments_of_another(tmp_path):
    chats = [[ASK, turn("assistant", None, tool_calls=[call(given)])] for given in ({"a": 1}, {"b": 2})]
    assert read_statements(save(tmp_path, [{"messages": chat} for chat in chats], "parquet"))[0] == chats


@pytest.mark.parametrize(
    "tools",
    [
        json.dumps(TOOLS),
        [SCHEMA],
        json.dumps([SCHEMA]),
        [{"type": "function", **SCHEMA}],
        [{"name": "add", "input_schema": SCHEMA["parameters"]}],
    ],
)
def test_tools_in_any_form_ride_on_the_first_message(file, tools):
    assert read_pairs(file([REPLIES | {"prompt": "Sum?", "tools": tools}]))[0][0] == [ASK | {"tools": TOOLS}]
    nested = REPLIES | {"system": "Be kind.", "input": {"messages": [ASK], "tools": tools}}
    around = {"tools": tools, "system": "Be kind.", "data": [REPLIES | {"prompt": "Sum?"}]}
    for content in ([nested], around):
        assert read_pairs(file(content))[0][0] == [SYSTEM | {"tools": TOOLS}, ASK]


@pytest.mark.parametrize("tools", ["", "[]", [], None])
def test_no_tools_leave_a_prompt_as_it_is(file, tools):
    assert read_pairs(file([REPLIES | {"prompt": "Sum?", "tools": tools}]))[0][0] == "Sum?"


WRITTEN_CALL = json.dumps({"name": "add", "arguments": NUMBERS})
THOUGHTFUL = SUM | {"reasoning_content": "Easy."}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"from": "function_call", "value": WRITTEN_CALL}, CALLS),
        ({"from": "function_call", "value": f"[{WRITTEN_CALL}]"}, CALLS),
        ({"role": "assistant", "function_call": {"name": "add", "arguments": NUMBERS}}, CALLS),
        (turn("assistant", [{"type": "tool_call", "value": WRITTEN_CALL}]), CALLS),
        (turn("assistant", "", tool_calls=[call('{"a": 2}')]), turn("assistant", "", tool_calls=[call('{"a": 2}')])),
        ({"from": "observation", "value": "2.5"}, RESULT),
        (turn("function", 2.5), RESULT),
        (turn("tool", {"sum": 2.5}), turn("tool", '{"sum": 2.5}')),
        (turn("user", [{"type": "text", "value": "Sum?"}]), ASK),
        (turn("assistant", None, refusal="No."), turn("assistant", "No.")),
        (SUM | {"thinking": "Easy."}, THOUGHTFUL),
        (
            turn("assistant", [{"type": "thinking", "thinking": "Easy."}, {"type": "text", "text": "It is 2.5."}]),
            THOUGHTFUL,
        ),
        ({"role": "model", "parts": [{"text": "Easy.", "thought": True}, {"text": "It is 2.5."}]}, THOUGHTFUL),
        (SUM | {"id": "m1", "weight": 1, "tool_calls": [], "refusal": None, "metadata": {"a": "It is a note."}}, SUM),
    ],
)
def test_other_forms_of_message_become_openais(file, given, expected):
    assert read_statements(file([{"messages": [ASK, given]}]))[0] == [[ASK, expected]]


@pytest.mark.parametrize(
    ("given", "name"),
    [
        (turn("narrator", "Later."), "'narrator'"),
        (turn("assistant", None), "neither text nor a tool call"),
        (turn("assistant", [{"type": "tool_use", "id": "1", "name": "add", "input": {}}]), "'tool_use'"),
        (turn("assistant", [{"type": "redacted_thinking", "data": "x"}]), "'redacted_thinking'"),
        ({"role": "model", "parts": [{"functionCall": {"name": "add"}}]}, "'functionCall'"),
        (turn("user", "Who?", images=["a.jpg"]), "'images'"),
        (SUM | {"label": True}, "'label'"),
        (SUM | {"channel": "analysis"}, "'channel'"),
        (SUM | {"scratchpad": "Let me add them."}, "'scratchpad'"),
        ({"from": "function_call", "value": "add(2)"}, "in place of a tool or its call"),
        (turn("system", "A.", tools=[{"type": "web_search"}]), "'web_search'"),
    ],
)
def test_what_has_no_place_in_a_message_is_refused_by_name(file, given, name):
    with pytest.raises(ValueError, match=f"record 1: the prompt .*{name}"):
        read_pairs(file([REPLIES | {"prompt": [ASK, given, ASK]}]))


def test_a_printed_chat_that_is_cut_short_is_no_text(file):
    with pytest.raises(ValueError, match="record 1: the prompt begins as a list of messages"):
        read_pairs(file([REPLIES | {"prompt": repr([SYSTEM, ASK])[:-9]}]))


@pytest.mark.parametrize("field", ["reasoning_content", "thinking", "reasoning"])
def test_a_replys_thought_comes_before_it_in_tags(file, field):
    record = {"prompt": "Sum?", "chosen": [SUM | {field: "Easy."}], "rejected": {"text": "Go.", field: "No."}}
    expected = ("Sum?", "<think>\nNo.\n</think>\n\nGo.", "<think>\nEasy.\n</think>\n\nIt is 2.5.")
    assert read_pairs(file([record])) == [expected]


@pytest.mark.parametrize("chosen", [[CALLS], [CALLS | {"content": "Wait."}], [CALLS, RESULT, SUM]])
def test_a_reply_that_calls_a_tool_is_refused(file, chosen):
    with pytest.raises(ValueError, match=r"record 1: .*\btool\b"):
        read_pairs(file([REPLIES | {"prompt": [ASK], "chosen": chosen}]))


@pytest.mark.parametrize(
    ("record", "chat"),
    [
        ({"messages": [ASK, SUM]}, [ASK, SUM]),
        ({"text": [ASK, SUM]}, [ASK, SUM]),
        ({"conversations": [{"from": "human", "value": "Sum?"}], "system": "Be kind."}, [SYSTEM, ASK]),
        ({"conversation": "Human: Sum?\n\nAssistant: It is 2.5."}, [ASK, SUM]),
        ({"prompt": "Sum?", "messages": [*AGENT, SUM], "tools": TOOLS}, [ASK | {"tools": TOOLS}, *AGENT[1:], SUM]),
        ({"prompt": "Sum?", "completion": "It is 2.5."}, [ASK, SUM]),
        ({"prompt": [SYSTEM, ASK], "completion": [THOUGHTFUL]}, [SYSTEM, ASK, THOUGHTFUL]),
        ({"prompt": "Sum?", "completion": [CALLS, RESULT, SUM]}, [ASK, CALLS, RESULT, SUM]),
        ({"system": "Be kind.", "question": "Sum?", "answer": "It is 2.5."}, [SYSTEM, ASK, SUM]),
    ],
)
@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_chat_is_a_statement(tmp_path, record, chat, suffix):
    labelled = save(tmp_path, [record | {"label": label} for label in (True, False)], suffix)
    assert read_statements(labelled) == ([chat, chat], [1, 0])
    assert read_statements(save(tmp_path, [record], suffix)) == ([chat], [None])


def test_bare_lists_of_messages_are_chats(file):
    chats = [[ASK, SUM], [ASK]]
    for content in (chats, "\n".join(map(json.dumps, chats)), {"chats": chats}):
        assert read_statements(file(content))[0] == chats
