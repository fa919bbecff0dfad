"""Peak memory and time at a usual size and at ten times it, each in a fresh process. For Linux.

    python -m benchmarks.memory [WORK ...]

The models are stand-ins with next to no weights. One has the activations of a 7B model, 32 blocks of width 4096, and is
given more examples. The other has a vocabulary of 150,000, and is given 12 pairs of longer replies. So the figures
are the library's own, and come on top of a real model's memory and forward passes.
"""

import multiprocessing
import re
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from huggingface_hub.utils import disable_progress_bars

from hf_icv import ProbeConfig, SteeredModelForCausalLM, fit_icv, fit_probe
from tests.support.tiny import make_model, make_tokenizer


def mebibytes(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def many_examples(work: str, count: int) -> Callable[[], object]:
    shape = {"hidden_size": 4096, "num_hidden_layers": 32, "intermediate_size": 4, "head_dim": 4}
    model, tokenizer = make_model(num_attention_heads=1, num_key_value_heads=1, **shape), make_tokenizer()
    if work != "probe":
        return partial(fit_icv, model, tokenizer, [(f"{n} bad", f"{n} good") for n in range(count)], method=work)
    config = ProbeConfig(templates=[(f"{{statement}}{mark}", " n", " y") for mark in "?!:"])
    return partial(
        fit_probe, model, tokenizer, list(map(str, range(count))), [n % 2 for n in range(count)], config=config
    )


def long_replies(work: str, tokens: int) -> Callable[[], object]:
    model, tokenizer = make_model(vocab_size=150_000, max_position_embeddings=4096), make_tokenizer(chat=True)
    replies = [(f"Reply {n} goes on. " * tokens)[: tokens - 1] + "." for n in range(12)]  # a token a character
    pairs = [(f"Question {n}?", reply, reply.upper()) for n, reply in enumerate(replies)]
    return partial(SteeredModelForCausalLM.from_demonstrations, model, tokenizer, pairs, method=work)


WORKS = {
    "mean": (many_examples, 256),
    "pca": (many_examples, 256),
    "probe": (many_examples, 100),
    "practice": (long_replies, 100),
    "preference": (long_replies, 100),
}


def measure(work: str, size: int) -> tuple[float, float]:
    disable_progress_bars()
    warnings.simplefilter("ignore")
    job = WORKS[work][0](work, size)
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before, started = mebibytes("VmRSS"), time.perf_counter()
    job()
    return mebibytes("VmHWM") - before, time.perf_counter() - started


if __name__ == "__main__":
    print("| Work | Examples, or tokens a reply | Peak memory (MiB) | Time (s) |\n|---|---|---|---|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for work in sys.argv[1:] or WORKS:
            for size in (WORKS[work][1], 10 * WORKS[work][1]):
                memory, seconds = pool.submit(measure, work, size).result()
                print(f"| {work} | {size} | {memory:.0f} | {seconds:.1f} |", flush=True)
