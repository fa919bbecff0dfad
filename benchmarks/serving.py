"""Tokens a second from `hf-icv serve`, with 16 clients that stream at once.

    python -m benchmarks.serving

Each client has its own strength and decay, and every other one uses two adapters. Replies may not end early.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import openai

from benchmarks.manners import questions
from tests.support.serving import serving

ADAPTER = Path(__file__).parents[1] / "model_cards/cheerful"
CLIENTS, NEW_TOKENS, END_TOKEN = 16, 64, "2"
DECAYS = (None, "exponential:0.9", "linear:32", "cosine:48:0.3")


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_args()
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
