"""Peak memory and time at a usual size and at ten times it, each in a fresh process. For Linux.

    python -m benchmarks.memory

The model is a stand-in with the activations of a 7B one, 32 blocks of width 4096, and next to no weights. So the
figures are the library's own, and come on top of a real model's memory and forward passes.
"""

import multiprocessing
import re
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from huggingface_hub.utils import disable_progress_bars

from hf_icv import ProbeConfig, fit_icv, fit_probe
from tests.support.tiny import make_model, make_tokenizer

SIZES = {"mean": 256, "pca": 256, "probe": 100}


def mebibytes(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(work: str, count: int) -> tuple[float, float]:
    disable_progress_bars()
    warnings.simplefilter("ignore")
    shape = {"hidden_size": 4096, "num_hidden_layers": 32, "intermediate_size": 4, "head_dim": 4}
    model = make_model(num_attention_heads=1, num_key_value_heads=1, **shape)
    tokenizer = make_tokenizer()
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before, started = mebibytes("VmRSS"), time.perf_counter()
    if work == "probe":
        config = ProbeConfig(templates=[(f"{{statement}}{mark}", " n", " y") for mark in "?!:"])
        fit_probe(model, tokenizer, list(map(str, range(count))), [n % 2 for n in range(count)], config=config)
    else:
        fit_icv(model, tokenizer, [(f"{n} bad", f"{n} good") for n in range(count)], method=work)
    return mebibytes("VmHWM") - before, time.perf_counter() - started


if __name__ == "__main__":
    print("| Work | Examples | Peak memory (MiB) | Time (s) |\n|---|---|---|---|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for work, size in SIZES.items():
            for count in (size, 10 * size):
                memory, seconds = pool.submit(measure, work, count).result()
                print(f"| {work} | {count} | {memory:.0f} | {seconds:.1f} |", flush=True)
