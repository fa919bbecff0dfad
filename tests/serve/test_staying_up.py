"""Limits, clients that leave, the key, and signals."""

import json
import random
import signal
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from urllib.parse import urlsplit

import httpx
import openai
import psutil
import pytest

from tests.support.serving import serving, wait_until

LONG = {"model": "plain", "prompt": "Once", "max_tokens": 4000, "temperature": 0}


def replies_under_way(server):
    return httpx.get(f"{server.url}/health").json()["replies"]


def begin(server, body, cut=None):
    """A connection that has sent a request, or the start of one."""
    address, body = urlsplit(server.url), json.dumps(body).encode()
    connection = socket.create_connection((address.hostname, address.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body[:cut])
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_answers_at_once_and_clients_that_leave_free_it(shelf, server, client, stream):
    with ExitStack() as connections:
        for _ in range(16):
            connections.enter_context(begin(server, LONG | {"stream": stream}))
        wait_until(lambda: replies_under_way(server) == 16)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            client.completions.create(**LONG)
    wait_until(lambda: replies_under_way(server) == 0, seconds=10)  # far less than those replies would take
    reply = client.completions.create(model="plain", prompt="Once", temperature=0)
    assert (reply.choices[0].text, reply.usage.completion_tokens) == (shelf.reply("Once", {"plain": 1}, 16), 16)


@pytest.mark.heavy
def test_a_thousand_requests_of_all_sorts(shelf, server):
    expected = cache(lambda prompt, name, strength: shelf.reply(prompt, {name: strength}, 4))

    def send(seed):
        chance = random.Random(seed)
        case = chance.choice(["Once", "a bc7777d ef.", "Hi " * 30]), chance.choice(["plain", "gated"]), seed % 3
        body = dict(zip(("prompt", "model", "steering"), case, strict=True)) | {"max_tokens": 4, "temperature": 0}
        match kind := chance.choice(["good"] * 6 + ["malformed", "oversized", "too long", "leaves", "half sent"]):
            case "good":
                return kind, http.post("completions", json=body).json()["choices"][0]["text"] == expected(*case)
            case "malformed":
                return kind, http.post(
                    "completions", content=json.dumps(body)[: chance.randrange(40)]
                ).status_code == 400
            case "oversized":
                return kind, http.post("completions", json=body | {"prompt": "x" * 2**20}).status_code == 413
            case "too long":
                return kind, http.post("completions", json=body | {"prompt": "x" * 5000}).status_code == 400
            case "leaves":
                with begin(server, LONG | {"stream": True}) as connection:
                    return kind, connection.recv(12) == b"HTTP/1.1 200"
            case _:
                begin(server, body, cut=20).close()
                return kind, True

    def after(seeds):
        outcomes.update(pool.map(send, seeds))
        wait_until(lambda: replies_under_way(server) == 0)
        return psutil.Process(server.process.pid).memory_info().rss / 2**20

    outcomes, logged = Counter(), len(server.log.read_text())
    with httpx.Client(base_url=f"{server.url}/v1", timeout=120) as http, ThreadPoolExecutor(6) as pool:
        warm, last = after(range(300)), after(range(300, 1000))
    print(outcomes, f"{warm:.0f} MiB after 300, {last:.0f} MiB after 1,000")
    assert [kind for kind, right in outcomes if not right] == []
    assert len(outcomes) == 6
    assert last - warm < 30
    assert server.log.read_text()[logged:] == ""


@pytest.mark.slow
def test_a_key_guards_every_route_and_sigterm_lets_replies_end(shelf, tmp_path):
    arguments = "--model", *shelf.ids("base"), "--api-key", "sésame", "--no-batching"
    with serving(tmp_path / "log", *arguments) as server, httpx.Client(base_url=server.url, timeout=120) as http:
        assert http.get("/health").json() == {"status": "ok", "batching": False, "replies": 0}
        for route in ("/", "/config", "/v1/models"):
            assert http.get(route).status_code == http.get(route, auth=("me", "wrong")).status_code == 401
            assert http.get(route, auth=("me", "sésame")).status_code == 200
        with pytest.raises(openai.AuthenticationError):
            server.client("wrong").models.list()

        page = http.send(http.build_request("GET", "/gradio_api/heartbeat/open"), auth=("", "sésame"), stream=True)
        body = LONG | {"model": "__base__", "max_tokens": 600, "stream": True}
        with http.stream(
            "POST", "/v1/completions", json=body, headers={"Authorization": "Bearer sésame".encode()}
        ) as r:
            lines = r.iter_lines()
            events = [next(lines)]
            server.process.send_signal(signal.SIGTERM)
            events += filter(None, lines)
        assert events.pop() == "data: [DONE]"
        written = "".join(json.loads(event.removeprefix("data: "))["choices"][0]["text"] for event in events)
        assert written == shelf.reply("Once", {}, 600)
        assert server.process.wait(60) == 0
        assert page.status_code == 200
        assert "sésame" not in server.log.read_text()
        assert server.log.read_text().splitlines()[-1].startswith("Stopping once 1 replies have ended")


@pytest.mark.parametrize(
    "route", ["proxy={url}/health", "file={url}/health", "file={folder}/log", "deep_link", "call/x"]
)
def test_gradio_serves_nothing_but_the_page(shelf, server, route):
    response = httpx.get(f"{server.url}/gradio_api/{route.format(url=server.url, folder=shelf.folder)}")
    assert response.status_code in (403, 404)
    assert response.json()["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize("path", ["{url}/health", "{folder}/log", "log"])
def test_an_event_cannot_name_a_file_or_a_url(shelf, server, path):
    file = {"path": path.format(url=server.url, folder=shelf.folder), "meta": {"_type": "gradio.FileData"}}
    response = httpx.post(f"{server.url}/gradio_api/queue/join", json={"data": [None, file], "fn_index": 0})
    assert (response.status_code, "uploaded or made here" in response.text) == (403, True)
