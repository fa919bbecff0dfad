"""What today's clients ask for beyond a plain chat, through those clients, on a model whose tokens are bytes."""

import json
import sys
from contextlib import closing, contextmanager
from typing import Literal

import jsonschema
import openai
import pytest
import torch
from langchain_core.messages import HumanMessage
from langchain_openai import ChatOpenAI, OpenAI
from pydantic import BaseModel
from starlette.testclient import TestClient
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_icv import SteeringConfig
from hf_icv.serve.catalog import Catalog
from hf_icv.serve.engine import Engine
from hf_icv.serve.guard import Access
from hf_icv.serve.job import Sampling
from hf_icv.serve.server import make_app
from tests.support.concepts import as_chat
from tests.support.tiny import assert_close, make_model, make_vector

pytestmark = pytest.mark.heavy

SPECIAL = ["<pad>", "<s>", "</s>", "<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>"]
TAGGED = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% if ponder %}{{ '<think>\\n' }}{% endif %}{% endif %}"
)
CHANNELS = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.role == 'assistant' %}<|channel|>final{% endif %}<|message|>{{ m.content }}{{ m.tool_calls }}<|end|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
PLAIN = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"
LIMIT, URL, HELLO = 300, "http://localhost/v1", as_chat("Hello")


class Place(BaseModel):
    sky: Literal["clear", "grey"]


class Weather(BaseModel):
    """Tell the weather."""

    place: Place
    n: bool


TOOLS = [openai.pydantic_function_tool(Weather), openai.pydantic_function_tool(Place)]
ARGUMENTS = {"place": {"sky": "grey"}, "n": True}
CALL = f"<tool_call>\n{json.dumps({'name': 'Weather', 'arguments': ARGUMENTS})}\n</tool_call>"


@contextmanager
def served(template, batching=False):
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)
    model = make_model(vocab_size=len(tokens), eos_token_id=[2, 7], max_position_embeddings=512)
    model.name_or_path = "tiny/base"
    catalog = Catalog.of(model, tokenizer, LIMIT)
    catalog.steered.add_adapter("a", SteeringConfig(rule="add"), make_vector())
    catalog.adapters.append("a")
    with (
        closing(Engine(catalog, max_requests=2, batching=batching)) as engine,
        TestClient(make_app(catalog, engine, Access.of("::1", [], [], None, None)), "http://localhost") as http,
    ):
        assert engine.batching == batching
        http.catalog, http.openai = (
            catalog,
            openai.OpenAI(base_url=URL, api_key="none", http_client=http, max_retries=0),
        )
        yield http


@pytest.fixture(scope="module")
def http():
    with served(TAGGED, batching=True) as running:
        yield running


@pytest.fixture
def script(monkeypatch):
    """Makes the model write a reply. It returns the list of the prompts that the model is then given."""

    def set_reply(http, reply):
        tokens, prompts = [*http.catalog.tokenizer(reply).input_ids, 2], []

        def choose(self, scores, ids, written):
            prompts.extend([] if written else [http.catalog.tokenizer.decode(ids[0])])
            return tokens[min(len(written), len(tokens) - 1)]

        monkeypatch.setattr(Sampling, "choose", choose)
        return prompts

    return set_reply


def ask(http, messages=HELLO, *, stream=False, **options):
    """The whole reply, as the client puts it together."""
    options = {"model": "a", "messages": messages} | options
    if not stream:
        return http.openai.chat.completions.create(**options)
    with http.openai.chat.completions.stream(**options) as events:
        return events.get_final_completion()


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_loop(http, script, stream):
    prompts = script(http, f"<think>Hm.</think>\n\nLet me see.\n{CALL}\n{CALL}")
    (choice,) = ask(http, tools=TOOLS, stream=stream).choices
    message, calls = choice.message, choice.message.tool_calls
    assert (choice.finish_reason, message.content, message.reasoning_content) == ("tool_calls", "Let me see.", "Hm.")
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == [("Weather", ARGUMENTS)] * 2
    assert calls[0].id != calls[1].id
    assert prompts == ["[Weather][Place]<s>user:Hello</s><s>assistant:"]

    prompts, result = script(http, "It rains. "), {"role": "tool", "tool_call_id": calls[0].id, "content": "rain</s>"}
    (choice,) = ask(http, [*HELLO, message, result], tools=TOOLS, stream=stream).choices
    assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("stop", "It rains. ", None)
    assert f'"arguments": {json.dumps(ARGUMENTS)}' in prompts[0]
    assert "<s>tool:rain" in prompts[0]


@pytest.mark.parametrize(
    ("reply", "options"),
    [
        (f"So {CALL[:40]}", {"tools": TOOLS}),
        ("Use the <think> tag.", {}),
        ("<tool_call>[1]</tool_call> Sorry.", {"tools": TOOLS}),
        (CALL, {"tools": TOOLS, "tool_choice": "none"}),
    ],
)
def test_a_call_that_is_broken_or_not_wanted_comes_back_as_text(http, script, reply, options):
    script(http, reply)
    message = ask(http, **options).choices[0].message
    assert (message.content, message.tool_calls) == (reply, None)


@pytest.mark.parametrize(("given", "arguments"), [('"arguments": ""', "{}"), ('"parameters": {"a": 1}', '{"a": 1}')])
def test_a_loosely_written_call_loses_nothing(http, script, given, arguments):
    script(http, f'Hi<tool_call>{{"name": "f", {given}}}</tool_call> there')
    message = ask(http, tools=TOOLS).choices[0].message
    assert (message.content, message.tool_calls[0].function.arguments) == ("Hi there", arguments)


def test_one_call_at_a_time(http, script):
    script(http, CALL * 2)
    assert len(ask(http, tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls) == 1


@pytest.mark.parametrize("name", ["Weather", "Place", None])
def test_a_random_model_can_be_forced_to_call(http, name):
    forced = {"type": "function", "function": {"name": name}} if name else "required"
    (choice,) = http.openai.chat.completions.parse(model="a", messages=HELLO, tools=TOOLS, tool_choice=forced).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, type(call.function.parsed_arguments).__name__) == (
        "tool_calls",
        name or call.function.name,
    )


def test_a_thought_that_the_template_opens_and_the_variables_that_the_base_shares(http, script, monkeypatch):
    prompts = script(http, "Hm.\n</think>\n\nYes.")
    message = ask(http, as_chat("<think>"), extra_body={"chat_template_kwargs": {"ponder": True}}).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "Yes.")
    monkeypatch.setattr(http.catalog.steered.steering_config["a"], "chat_template_kwargs", {"ponder": True})
    ask(http, model="tiny/base")
    ask(http, extra_body={"chat_template_kwargs": {"ponder": False}})
    assert [prompt.endswith("<think>\n") for prompt in prompts] == [True, True, False]


def test_channels(script):
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    with served(CHANNELS) as http:
        script(http, f"{thought}<|channel|>final<|message|>Sí.")
        message = ask(http, stream=True).choices[0].message
        assert (message.reasoning_content, message.content) == ("Hm.", "Sí.")
        script(http, f'{thought}<|channel|>commentary to=functions.Place json<|message|>{{"sky": "grey"}}<|call|>')
        (call,) = ask(http, tools=TOOLS).choices[0].message.tool_calls
        assert (call.function.name, call.function.arguments) == ("Place", '{"sky": "grey"}')


def test_calls_in_the_form_of_qwen3_coder(script):
    with served(
        TAGGED.replace("<s>assistant:", "<|im_start|>assistant\n").replace("<tool_call>", "<function=")
    ) as http:
        parameters = '<parameter=place>{"sky": "grey"}</parameter><parameter=n>True</parameter>'
        script(http, f"<tool_call><function=Weather>{parameters}</function></tool_call>")
        assert json.loads(ask(http, tools=TOOLS).choices[0].message.tool_calls[0].function.arguments) == ARGUMENTS


@pytest.mark.parametrize(
    ("sign", "reply", "count"),
    [
        (
            "<arg_key>",
            '<tool_call>Weather\n<arg_key>place</arg_key>\n<arg_value>{"sky": "grey"}</arg_value>\n'
            "<arg_key>n</arg_key><arg_value>true</arg_value></tool_call>",
            1,
        ),
        ("[TOOL_CALLS] [ARGS]", f"[TOOL_CALLS]Weather[ARGS]{json.dumps(ARGUMENTS)}" * 2, 2),
        ("[TOOL_CALLS]", f"[TOOL_CALLS] {json.dumps([{'name': 'Weather', 'arguments': ARGUMENTS}] * 2)}", 2),
        ('{"name": function name, "parameters"', json.dumps({"name": "Weather", "parameters": ARGUMENTS}), 1),
    ],
    ids=["GLM", "Mistral", "older Mistral", "Llama 3"],
)
def test_calls_in_other_forms(script, sign, reply, count):
    with served(TAGGED.replace("<tool_call>", sign)) as http:
        script(http, reply)
        message = ask(http, tools=TOOLS, stream=True).choices[0].message
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
        assert (message.content, calls) == ("", [("Weather", ARGUMENTS)] * count)
        script(http, text := '{"name": "Ann", "age": 3}')
        assert ask(http, tools=TOOLS).choices[0].message.content == text


def test_the_defaults_of_open_webui_and_continue_on_a_model_with_no_tools(script):
    with served(PLAIN) as http:
        prompts = script(http, "Hi.")
        assert (
            ask(http, tools=TOOLS, stream=True, stream_options={"include_usage": True}).choices[0].message.content
            == "Hi."
        )
        assert ask(http, max_tokens=4096, stream=True).choices[0].message.content == "Hi."
    assert prompts == ["<s>Hello</s>"] * 2


@pytest.mark.parametrize("length", [4096, -1])
def test_a_length_that_does_not_fit_is_cut(http, length):
    reply = http.openai.completions.create(
        model="a", prompt="x" * (LIMIT - 5), max_tokens=length, logit_bias={"2": -100, "7": -100}
    )
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (LIMIT, "length")


def test_parse(http):
    reply = http.openai.chat.completions.parse(model="a", messages=HELLO, response_format=Weather, seed=0)
    assert isinstance(reply.choices[0].message.parsed, Weather)


@pytest.mark.parametrize("strength", [-100, 0, 1, 100])
def test_every_reply_that_ends_under_a_schema_is_valid(http, strength):
    fields = {
        "user": {"type": "string", "maxLength": 3},
        "n": {"type": "integer", "minimum": -3, "maximum": 40},
        "none": {"const": None},
    }
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "own", "schema": schema}}
    extra = {"steering": strength, "chat_template_kwargs": {"ponder": True}}
    choices = ask(http, response_format=wanted, n=6, seed=0, temperature=2, extra_body=extra).choices
    assert [choice.finish_reason for choice in choices] == ["stop"] * 6
    for choice in choices:
        jsonschema.validate(json.loads(choice.message.content), schema)


@pytest.mark.parametrize(
    "schema", [{"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, {"$ref": "#/nowhere"}]
)
def test_a_schema_that_cannot_be_kept_to_is_refused(http, schema):
    with pytest.raises(openai.BadRequestError, match="cannot be followed"):
        ask(http, response_format={"type": "json_schema", "json_schema": {"name": "own", "schema": schema}})


def log_probs(http, ids, strength):
    return http.catalog.steered(torch.tensor([ids]), steering_strength={"a": strength}).logits[0].log_softmax(dim=1)


@pytest.mark.parametrize("stream", [False, True])
def test_log_probabilities_are_the_steered_model_s_before_sampling_changes_them(http, stream):
    tokenizer = http.catalog.tokenizer
    (bias,) = tokenizer("q").input_ids
    options = {"logprobs": True, "top_logprobs": 3, "logit_bias": {str(bias): 100}, "temperature": 0.5}
    entries = ask(http, stream=stream, stop="qqqq", **options).choices[0].logprobs.content
    expected = log_probs(http, tokenizer("<s>user:Hello</s><s>assistant:qqq").input_ids, 1)[-4:]
    assert [(entry.token, entry.bytes) for entry in entries] == [("q", [113])] * 4
    assert_close(torch.tensor([entry.logprob for entry in entries]), expected[:, bias])
    assert_close(
        torch.tensor([[top.logprob for top in entry.top_logprobs] for entry in entries]), expected.topk(3).values
    )


@pytest.mark.parametrize(("strength", "length"), [(0, 1), (1, 1), (-1, 0)])
def test_echo_scores_a_list_of_prompts_as_lm_eval_asks(http, monkeypatch, strength, length):
    monkeypatch.setattr("hf_icv.passes.likelihood._LOGITS_AT_ONCE", 1000)
    texts = ["The soup was hot.", "No", "a"]
    prompts = http.catalog.tokenizer(texts).input_ids
    options = {"echo": True, "logprobs": 1, "logit_bias": {"2": 100}, "extra_body": {"steering": strength}}
    choices = http.openai.completions.create(model="a", prompt=prompts, max_tokens=length, **options).choices
    for choice, text, ids in zip(choices, texts, prompts, strict=True):
        found, expected = choice.logprobs, log_probs(http, ids, strength)[: len(ids) + length - 1]
        assert (choice.text, found.tokens, found.token_logprobs[0]) == (text, [*text, *["</s>"] * length], None)
        assert found.text_offset == list(range(len(text) + length))
        assert_close(torch.tensor(found.token_logprobs[1:]), expected[range(len(expected)), (ids + [2] * length)[1:]])
        assert_close(torch.tensor([max(top.values()) for top in found.top_logprobs[1:]]), expected.amax(dim=1))


def test_the_tokens_of_one_character_share_its_offset(http):
    reply = http.openai.completions.create(model="a", prompt="é a", echo=True, logprobs=0, max_tokens=0)
    assert reply.choices[0].logprobs.text_offset == [0, 0, 1, 2]


def test_many_choices_take_one_place_and_each_has_a_seed_of_its_own(http):
    options = {"model": "a", "max_tokens": 4, "logit_bias": {"2": -100, "7": -100}}
    reply = http.openai.completions.create(prompt=["ab", "cde"], n=9, seed=5, **options)
    assert [choice.index for choice in reply.choices] == list(range(18))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 72)
    assert reply.choices[17].text == http.openai.completions.create(prompt="cde", seed=13, **options).choices[0].text
    assert len({choice.text for choice in reply.choices}) > 9


def test_langchain(http, script):
    options = {"model": "a", "base_url": URL, "api_key": "none", "http_client": http, "temperature": 0}
    completing = OpenAI(max_tokens=4, **options)
    assert completing.batch(["ab", "cde"]) == [completing.invoke("ab"), completing.invoke("cde")]
    script(http, CALL)
    chat = ChatOpenAI(**options).bind_tools([Weather])
    (call,) = (reply := chat.invoke("Hello")).tool_calls
    assert (call["name"], call["args"]) == ("Weather", ARGUMENTS)
    script(http, "Grey.")
    history = [HumanMessage("Hello"), reply, {"role": "tool", "tool_call_id": call["id"], "content": "grey"}]
    assert "".join(chunk.content for chunk in chat.stream(history)) == "Grey."


def test_replies_take_turns_if_transformers_batching_has_moved(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "hf_icv.model.batching", None)
    with served(PLAIN) as http, closing(Engine(http.catalog, max_requests=1)) as engine:
        assert not engine.batching
    assert "take turns" in caplog.text
