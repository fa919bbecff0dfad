"""A chat adapter at three strengths, as LoRAs in one vLLM server and as itself in `hf-icv serve`.

    python -m benchmarks.vllm_dial VLLM [MANNER]

VLLM is the path of the `vllm` command, in an environment of its own. MANNER names a chat adapter in model_cards/. Both
servers get the chat benchmark's test questions, 16 at a time. LoRAs that are in --out are not exported again.
"""

import argparse
import re
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import openai
import torch
from peft import PeftModel

from benchmarks.chat import add_model_options
from benchmarks.manners import MANNERS, questions
from benchmarks.probes import heading
from benchmarks.tasks import load
from benchmarks.work import DISTINCT_BIGRAMS, SHORT_TOKENS, distinct_bigrams
from hf_icv import export_adapter
from tests.support.serving import serving, wait_until

STRENGTHS, CLIENTS, CONTEXT = (0.5, 1.0, 1.5), 16, 512


@contextmanager
def vllm(command: str, model: str, dtype: str, loras: Path) -> Iterator[openai.OpenAI]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    modules = [f"{strength:g}={loras}/strength_{strength:g}" for strength in STRENGTHS]
    options = f"--host 127.0.0.1 --port {port} --dtype {dtype} --enforce-eager --max-model-len {CONTEXT} --enable-lora"
    arguments = [
        command,
        "serve",
        model,
        *options.split(),
        "--max-loras",
        str(len(modules)),
        "--lora-modules",
        *modules,
    ]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)

    def is_up() -> bool:
        assert process.poll() is None, f"vLLM stopped. See {log.name}."
        with suppress(openai.APIConnectionError):
            return bool(client.models.list())
        return False

    with (loras.parent / "vllm.log").open("w") as log, subprocess.Popen(arguments, stdout=log, stderr=log) as process:
        try:
            wait_until(is_up, 900)
            yield client
        finally:
            process.terminate()


def measure(client: openai.OpenAI, tokenizer: Any, manner: str, step: int, name: str, **request: Any) -> None:
    def ask(question: Any) -> tuple[bool, int, str]:
        reply = client.chat.completions.create(
            messages=question.messages, max_tokens=SHORT_TOKENS, temperature=0, **request
        )
        text = reply.choices[0].message.content
        varied = distinct_bigrams(tokenizer(text).input_ids) >= DISTINCT_BIGRAMS
        return (
            bool(MANNERS[manner].judge(text) and re.search(question.expected, text) and varied),
            reply.usage.completion_tokens,
            text,
        )

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        good, tokens, texts = zip(*clients.map(ask, questions("test")[::step]), strict=True)
    print(
        f"| {name} | {fmean(good):.2f} | {sum(tokens) / (time.perf_counter() - start):.1f} | {texts[0]!r} |", flush=True
    )


@torch.no_grad()
def gap_from_peft(client: openai.OpenAI, model: Any, tokenizer: Any, loras: Path) -> float:
    """The greatest difference in the log-probability of a text's tokens."""
    ids = tokenizer("A glacier be a river of ice that moves by its own weight.").input_ids
    reply = client.completions.create(model="1", prompt=ids, max_tokens=1, echo=True, logprobs=0)
    logits = PeftModel.from_pretrained(model, loras / "strength_1")(torch.tensor([ids])).logits[0, :-1]
    expected = logits.float().log_softmax(dim=1)[range(len(ids) - 1), ids[1:]]
    return float((torch.tensor(reply.choices[0].logprobs.token_logprobs[1:-1]) - expected).abs().max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("vllm")
    parser.add_argument("manner", nargs="?", default="pirate")
    parser.add_argument("--every", type=int, default=1, help="The step among the questions.")
    add_model_options(parser)
    arguments = parser.parse_args()
    manner, (model, tokenizer) = arguments.manner, load(arguments.model, arguments.dtype)
    adapter, loras = Path(__file__).parents[1] / "model_cards" / manner, arguments.out.resolve() / "vllm" / manner
    if not loras.exists():
        loras.parent.mkdir(parents=True, exist_ok=True)
        print(export_adapter(adapter, loras, format="lora", model=model, tokenizer=tokenizer, strengths=STRENGTHS))
    heading("Server and strength", "Good replies", "Tokens a second", "The first reply")
    with vllm(arguments.vllm, arguments.model, arguments.dtype, loras) as client:
        gap = gap_from_peft(client, model, tokenizer, loras)
        for strength in STRENGTHS:
            measure(client, tokenizer, manner, arguments.every, f"vLLM, {strength:g}", model=f"{strength:g}")
    with serving(loras.parent / "own.log", str(adapter), "--dtype", arguments.dtype) as server:
        for strength in STRENGTHS:
            request = {"model": manner, "extra_body": {"steering": strength}}
            measure(server.client(), tokenizer, manner, arguments.every, f"hf-icv, {strength:g}", **request)
    print(f"\nvLLM's log-probabilities are within {gap:.2g} of PEFT's.")


if __name__ == "__main__":
    main()
