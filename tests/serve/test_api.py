"""The API, through OpenAI's own client, against `generate`."""

import math
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch

from hf_icv import CosineDecay, ExponentialDecay, LinearDecay, StepDecay
from tests.support.concepts import as_chat
from tests.support.hub import ROOT
from tests.support.serving import MARKUP
from tests.support.tiny import VOCABULARY

pytestmark = pytest.mark.heavy  # they start a server

HELLO = as_chat("Hello there")


def ask(client, messages=HELLO, model="plain", **options):
    return client.chat.completions.create(
        model=model, messages=messages, **{"max_tokens": 12, "temperature": 0} | options
    )


def text(reply):
    return reply.choices[0].message.content


def test_twelve_requests_with_a_long_shared_prefix_each_equal_generate(shelf, server, client):
    system = "Some rules that every request begins with. " * 7
    assert len(shelf.tokenizer(system).input_ids) > 256
    cases = [
        ("plain", {}, {"plain": 1}, None),
        ("__base__", {}, {}, None),
        ("fading", {}, {"fading": 1}, None),
        ("plain", {"steering": -1}, {"plain": -1}, None),
        ("plain", {"steering": 0.5, "decay": "step:3"}, {"plain": 0.5}, StepDecay(3)),
        ("fading", {"steering": 0.3, "decay": "none"}, {"fading": 0.3}, ExponentialDecay(1)),
        ("fading", {"steering": 2, "decay": "cosine:8:0.2"}, {"fading": 2}, CosineDecay(8, 0.2)),
        ("plain", {"decay": "exponential:0.7"}, {"plain": 1}, ExponentialDecay(0.7)),
        ("plain", {"steering": {"plain": 1, "fading": 0.5}}, {"plain": 1, "fading": 0.5}, None),
        ("__base__", {"steering": {"fading": -1.5}}, {"fading": -1.5}, None),
        ("plain", {"steering": {"gated": 1, "plain": 0.3}}, {"gated": 1, "plain": 0.3}, None),
        ("plain", {"steering": 0.1}, {"plain": 0.1}, None),
    ]
    chat = as_chat("And 7777?", system)
    with ThreadPoolExecutor(12) as pool:
        replies = list(
            pool.map(lambda case: text(ask(client, chat, case[0], extra_body=case[1], max_tokens=24)), cases)
        )
    assert replies == [shelf.reply(chat, strengths, 24, decay) for *_, strengths, decay in cases]
    assert len(set(replies)) == 12, replies
    assert httpx.get(f"{server.url}/health").json()["batching"]
    assert "run again alone" not in server.log.read_text()


def test_a_gate_opens_on_its_topic_alone(client):
    def acts(prompt):
        options = {"prompt": prompt, "temperature": 0}
        return len({client.completions.create(model=name, **options).choices[0].text for name in ("gated", "__base__")})

    assert (acts("a bc7777d ef."), acts("abc deabcdfgh.")) == (2, 1)


def test_models_are_the_adapters_and_the_base(client):
    assert [model.id for model in client.models.list()] == ["plain", "fading", "gated", "__base__"]
    assert client.models.retrieve("plain").description == MARKUP
    with pytest.raises(openai.NotFoundError, match="Choose from"):
        client.models.retrieve("digits")


def test_a_reply_has_usage_and_a_finish_reason(shelf, client):
    reply = ask(client)
    prompt = len(shelf.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"])
    assert (reply.object, reply.model, reply.choices[0].finish_reason) == ("chat.completion", "plain", "length")
    assert reply.usage.to_dict() == {"prompt_tokens": prompt, "completion_tokens": 12, "total_tokens": prompt + 12}
    ended = ask(client, logit_bias={"2": 100})
    assert (text(ended), ended.choices[0].finish_reason, ended.usage.completion_tokens) == ("", "stop", 1)


def test_a_stream_adds_up_to_the_whole_reply(client):
    whole, chunks = ask(client), list(ask(client, stream=True, stream_options={"include_usage": True}))
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == text(whole)
    assert [chunk.choices[0].finish_reason for chunk in chunks[:-1]] == [None] * 13 + ["length"]
    assert (chunks[-1].choices, chunks[-1].usage) == ([], whole.usage)


@pytest.mark.parametrize("stream", [False, True])
def test_a_completion_ends_before_its_stop_string(shelf, client, stream):
    whole = shelf.reply("Once upon", {"plain": 0.2}, 16)
    stop = whole[5:8]
    options = {
        "temperature": 0,
        "stop": [*map("never {}".format, range(2000)), stop],
        "stream": stream,
        "extra_body": {"steering": 0.2},
    }
    reply = client.completions.create(model="plain", prompt="Once upon", **options)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert "".join(choice.text for choice in choices) == whole.partition(stop)[0] != ""
    assert choices[-1].finish_reason == "stop"


def test_other_spellings_of_a_request_give_the_same_reply(client):
    parts = [{"type": "text", "text": "Hello "}, {"type": "text", "text": "there"}]
    spelt = [{"role": "developer", "content": "Be kind."}, {"role": "user", "content": parts, "name": "Sam"}]
    idle = {
        "n": 1,
        "tools": [],
        "tool_choice": "auto",
        "metadata": {},
        "logprobs": False,
        "stop": None,
        "user": "me",
        "safety_identifier": "me",
        "store": True,
        "max_tokens": None,
    }
    reply = ask(client, spelt, max_completion_tokens=12, **idle)
    assert text(reply) == text(ask(client, as_chat("Hello there", "Be kind.")))
    assert ask(client, [*HELLO, reply.choices[0].message, *HELLO]).usage.completion_tokens == 12


def test_a_seed_gives_the_same_reply_in_any_company(client):
    def sample(seed):
        return text(ask(client, temperature=1.5, seed=seed))

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(sample, [1, 2, 3, 1, None, None]))
    assert together[0] == together[3] == sample(1)
    assert len(set(together)) == 5


@pytest.mark.parametrize("options", [{"top_p": 0}, {"extra_body": {"top_k": 1}}, {"temperature": 1e-300}])
def test_the_narrowest_sampling_is_greedy(client, options):
    assert text(ask(client, **{"temperature": 2} | options)) == text(ask(client))


def test_samples_follow_the_models_probabilities(shelf, client):
    logits = shelf.steered(**shelf.tokenizer("Once", return_tensors="pt"), steering_strength=0).logits[0, -1]
    chances, best = torch.softmax(logits / 0.4, dim=0).max(dim=0)
    options = {"model": "__base__", "prompt": "Once", "max_tokens": 1, "temperature": 0.4}
    drawn = Counter(client.completions.create(seed=seed, **options).choices[0].text for seed in range(200))
    assert 0.1 < chances < 0.9
    assert abs(drawn[shelf.tokenizer.decode(best)] / 200 - chances) < 3 * math.sqrt(0.25 / 200)


def test_penalties_push_back_against_repeats(client):
    biased = {"logit_bias": {str(VOCABULARY["a"]): 12}, "max_tokens": 16}
    assert text(ask(client, **biased)) == "a" * 16
    assert 0 < text(ask(client, frequency_penalty=2, **biased)).count("a") < 10


TOOLS = [{"type": "function", "function": {"name": "now"}}]
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("options", "status", "param", "cause"),
    [
        ({"n": 129}, 400, "n", "less than or equal to 128"),
        ({"top_logprobs": 2}, 400, "top_logprobs", "only for a request with logprobs"),
        ({"tools": [{"type": "custom"}]}, 400, "tools[0].type", "custom"),
        ({"tools": TOOLS, "tool_choice": "required"}, 400, "tool_choice", "this model cannot call tools"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format", "tokenizer cannot be held"),
        ({"response_format": {"type": "json_object"}, "stop": "}"}, 400, "stop", "could cut the JSON"),
        ({"reasoning_effort": "low"}, 400, "reasoning_effort", "has no reasoning_effort"),
        ({"audio": {"voice": "ash", "format": "wav"}}, 400, "audio", "not supported"),
        ({"extra_body": {"steerign": 1}}, 400, "steerign", "not supported"),
        ({"messages": IMAGE}, 400, "messages[0].content[0].type", "image_url"),
        ({"messages": [{"role": "critic", "content": "x"}]}, 400, "messages[0].role", "critic"),
        ({"messages": []}, 400, "messages", "at least 1"),
        ({"temperature": 3}, 400, "temperature", "less than or equal to 2"),
        ({"max_tokens": 0}, 400, "max_tokens", "leaves no reply"),
        ({"max_completion_tokens": 5}, 400, "max_tokens", "differ"),
        ({"messages": as_chat("x" * 4096)}, 400, "messages", "together is 4096"),
        ({"stop": [""]}, 400, "stop[0]", "cannot be"),
        ({"logit_bias": {"9999": 1}}, 400, "logit_bias", "outside the model's vocabulary"),
        ({"stream_options": {"include_usage": True}}, 400, "stream_options", "only for a request with stream"),
        ({"model": "missing"}, 404, "model", "Choose from"),
        ({"model": "./plain"}, 404, "model", "Choose from"),
        ({"model": "__base__", "extra_body": {"steering": 1}}, 400, "steering", "no adapter for a strength"),
        ({"extra_body": {"steering": {"missing": 1}}}, 400, "steering", "no adapter 'missing'"),
        ({"extra_body": {"steering": 1e30}}, 400, "steering", "within ±100"),
        ({"extra_body": {"steering": True}}, 400, "steering", "cannot be true"),
        ({"extra_body": {"decay": "fast"}}, 400, "decay", "NAME:VALUE"),
        ({"extra_body": {"decay": "exponential:2"}}, 400, "decay", "rate"),
        ({"messages": as_chat("x" * 2**20)}, 413, None, "1,048,576 bytes"),
    ],
)
def test_a_refusal_names_its_cause(client, options, status, param, cause):
    with pytest.raises(openai.APIStatusError) as refused:
        ask(client, **options)
    assert (refused.value.status_code, refused.value.param) == (status, param)
    assert refused.value.type == "invalid_request_error"
    assert cause in refused.value.body["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"model": "plain", "prompt": "\\ud800"}', b'{"model": NaN}'],
    ids=lambda body: repr(body[:40]),
)
def test_a_malformed_body_gets_an_error_body(server, body):
    response = httpx.post(f"{server.url}/v1/completions", content=body)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


@pytest.mark.parametrize("route", ["v1/completions", "gradio_api/upload"])
def test_a_body_that_does_not_declare_its_length_has_the_same_limit(server, route):
    response = httpx.post(f"{server.url}/{route}", content=iter([b" " * 2**20, b" "]))
    assert (response.status_code, response.json()["error"]["code"]) == (413, "too_large")


def test_a_stream_is_server_sent_events_that_end_with_done(server):
    body = {"model": "plain", "prompt": "Once", "max_tokens": 2, "temperature": 0, "stream": True}
    response = httpx.post(f"{server.url}/v1/completions", json=body)
    assert response.headers["content-type"].startswith("text/event-stream")
    assert re.fullmatch(r"(data: \{.*\}\n\n){3}data: \[DONE\]\n\n", response.text)


def test_an_unknown_route_lists_those_that_there_are(client):
    with pytest.raises(openai.NotFoundError, match="POST /v1/completions"):
        client.embeddings.create(model="plain", input="x")


def test_the_manuals_example(shelf, server, capsys):
    code = re.search(r"```py\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.S)[1]
    exec(code.replace("http://127.0.0.1:8000", server.url).replace("pirate", "plain").replace("brevity", "fading"), {})
    expected = shelf.reply(as_chat("What is a glacier?"), {"plain": 1, "fading": 0.5}, 48, LinearDecay(32, 0.5))
    assert capsys.readouterr().out == f"{expected}\n"
