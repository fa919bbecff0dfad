"""Tokens a second from `hf-icv serve`, with 16 clients that stream at once.

    python -m benchmarks.serving

Each client has its own strength and decay, and every other one uses two adapters. Replies may not end early.

    python -m benchmarks.serving --oversized

What it costs to refuse thirty prompts of 1 MB that come at once, and how long a small request takes meanwhile.
"""

import argparse
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from statistics import median

import httpx
import openai
import psutil

from benchmarks.manners import questions
from tests.support.serving import Server, serving

ADAPTER = Path(__file__).parents[1] / "model_cards/cheerful"
CLIENTS, NEW_TOKENS, END_TOKEN = 16, 64, "2"
DECAYS = (None, "exponential:0.9", "linear:32", "cosine:48:0.3")
BASE, OVERSIZED_REQUESTS, MEGABYTE = "HuggingFaceTB/SmolLM2-135M-Instruct", 30, 10**6
PROSE = ("A glacier is a river of ice that moves by its own weight. " * MEGABYTE)[:MEGABYTE]
OVERSIZED = {
    "chat, prose": {"messages": [{"role": "user", "content": PROSE}]},
    "chat, 1,000 turns": {"messages": [{"role": "user", "content": PROSE[:1000]}] * 1000},
    "chat, spaces": {"messages": [{"role": "user", "content": " " * MEGABYTE}]},
    "completion, prose": {"prompt": PROSE},
    "completion, tokens": {"prompt": [[7] * (MEGABYTE // 3)]},
}


def tokens_of(client: openai.OpenAI, steered: bool, number: int) -> int:
    strengths = {"a": (number + 1) / CLIENTS} | ({"b": -0.3} if number % 2 else {})
    *_, last = client.chat.completions.create(
        model="__base__",
        messages=questions("test")[number].messages,
        max_tokens=NEW_TOKENS,
        temperature=0,
        logit_bias={END_TOKEN: -100},
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"steering": strengths, "decay": DECAYS[number // 2 % len(DECAYS)]} if steered else None,
    )
    return last.usage.completion_tokens


def rate(client: openai.OpenAI, steered: bool) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        return sum(clients.map(partial(tokens_of, client, steered), range(CLIENTS))) / (time.perf_counter() - start)


def refusing(server: Server, prompt: dict) -> str:
    process, body = psutil.Process(server.process.pid), json.dumps({"model": "__base__", **prompt})

    def send_oversized() -> None:
        error = http.post("chat/completions" if "messages" in prompt else "completions", content=body).json()["error"]
        assert error["code"] == "context_length_exceeded", error

    def small_request_seconds(delay: float = 0) -> float:
        time.sleep(delay)
        small = {"model": "__base__", "prompt": "The hotel was", "max_tokens": 1}
        return http.post("completions", json=small).raise_for_status().elapsed.total_seconds()

    with httpx.Client(base_url=f"{server.url}/v1", timeout=600) as http, ThreadPoolExecutor(64) as clients:
        idle = median(small_request_seconds() for _ in range(5))
        start, cpu, memory = time.perf_counter(), sum(process.cpu_times()[:2]), [process.memory_info().rss]
        sent = [clients.submit(send_oversized) for _ in range(OVERSIZED_REQUESTS)]
        small = clients.submit(small_request_seconds, 0.3)
        while wait(sent, timeout=0.02).not_done:
            memory.append(process.memory_info().rss)
        seconds, cpu = time.perf_counter() - start, sum(process.cpu_times()[:2]) - cpu
        for request in sent:
            request.result()
        return (
            f"{seconds:.1f} s, {cpu:.1f} s of CPU, peak {max(memory) / 2**20:.0f} MiB from {memory[0] / 2**20:.0f}, "
            f"a small request {small.result():.2f} s against {idle:.2f} s when idle"
        )


def report_refusals(dtype: str) -> None:
    for name, prompt in OVERSIZED.items():  # each on a new server, since freed memory stays with a process
        arguments = "--model", BASE, "--dtype", dtype
        with tempfile.TemporaryDirectory() as scratch, serving(Path(scratch, "log"), *arguments) as server:
            print(f"{name}: {refusing(server, prompt)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--oversized", action="store_true")
    arguments = parser.parse_args()
    if arguments.oversized:
        return report_refusals(arguments.dtype)
    served = f"a={ADAPTER}", f"b={ADAPTER}", "--dtype", arguments.dtype
    with tempfile.TemporaryDirectory() as scratch:
        with serving(Path(scratch, "log"), *served) as server:
            rate(client := server.client(), True)  # to warm up
            rounds = [(rate(client, True), rate(client, False)) for _ in range(arguments.rounds)]
        with serving(Path(scratch, "log"), *served, "--no-batching") as server:
            in_turn = rate(server.client(), True)
    steered, unsteered = map(median, zip(*rounds, strict=True))
    print("Rounds:", ", ".join(f"{first:.1f} and {second:.1f}" for first, second in rounds))
    print(f"Steered {steered:.1f}, unsteered {unsteered:.1f}, steered in turn {in_turn:.1f} tokens a second")
    print(f"{steered / in_turn:.2f} times the rate in turn, and {steered / unsteered:.2f} of the unsteered rate")


if __name__ == "__main__":
    main()
