"""Fitting and decoding on a GPU or a CPU, beside the bare backbone and both peers. It downloads nothing.

    make .venv-peers
    PYTHONPATH=.venv-peers .venv/bin/python -m benchmarks.device [PART ...]

The model is random. On a GPU with 40 GiB free it has Llama-3-8B's shape, and elsewhere that depth and a small width.
"""

import argparse
import copy
import random
import subprocess
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from statistics import median

import torch
from huggingface_hub.utils import disable_progress_bars
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from benchmarks import peers
from hf_icv import ExponentialDecay, SteeredModelForCausalLM, SteeringConfig, fit_icv, fit_probe
from hf_icv.backbone.devices import spare_bytes
from tests.support.operators import extra_operators
from tests.support.tiny import CHAT_TEMPLATE, SPECIAL

LARGE = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
SMALL = {
    "hidden_size": 128,
    "intermediate_size": 448,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "vocab_size": 4096,
}
BATCH_SIZES = (32, 128, 512)
WORDS = [f"w{number}" for number in range(4000)]


class Benchmark:
    def __init__(self, device: torch.device) -> None:
        large, self.device = (spare_bytes(device) or 0) > 40 * 2**30, device
        config = LlamaConfig(
            num_hidden_layers=32,
            max_position_embeddings=8192,
            eos_token_id=2,
            pad_token_id=0,
            **LARGE if large else SMALL,
        )
        torch.manual_seed(0)
        with device:
            self.model = AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16 if large else torch.float32
            ).eval()
        self.tokenizer, self.chance = make_tokenizer(), random.Random(0)
        print(f"{self.model.num_parameters() / 1e9:.2f}B parameters in {self.model.dtype} on {device}")

    def text(self, words: int | None = None) -> str:
        """By default about as long as a sentence of a review."""
        return " ".join(self.chance.choices(WORDS, k=words or self.chance.randint(4, 16))) + " ."

    def seconds(self, work: Callable[[], object]) -> float:
        wait = torch.accelerator.synchronize if self.device.type != "cpu" else lambda: None
        wait()
        started = time.perf_counter()
        work()
        wait()
        return time.perf_counter() - started

    def best(self, work: Callable[[int], object], sizes: tuple[int, ...] = BATCH_SIZES) -> tuple[float, int]:
        """The median time at the best batch size, and that size."""
        times = {}
        for size in sizes:
            with suppress(torch.OutOfMemoryError):
                times[size] = self.seconds(partial(work, size))
        size = min(times, key=times.__getitem__)
        return median(self.seconds(partial(work, size)) for _ in range(3)), size

    def fit(self) -> None:
        model, tokenizer, pairs = self.model, self.tokenizer, [(self.text(), self.text()) for _ in range(500)]
        texts = sorted((text for pair in pairs for text in pair), key=len)

        @torch.no_grad()
        def backbone(size: int) -> None:
            for first in range(0, len(texts), size):
                inputs = tokenizer(texts[first : first + size], padding=True, return_tensors="pt")
                model.base_model(**inputs.to(self.device), use_cache=False)

        floor, size = self.best(backbone)
        print(f"500 pairs: the backbone on sorted texts {floor:.2f} s at batch size {size}", flush=True)
        for method in ("mean", "pca"):
            taken, _ = self.best(lambda _, method=method: fit_icv(model, tokenizer, pairs, method=method), (0,))
            print(f"  {method}: {taken:.2f} s ({taken / floor:.2f}×)", flush=True)
        for peer in (peers.steering_vectors, peers.repeng):
            taken, size = self.best(partial(peer, model, tokenizer, pairs))
            print(f"  {peer.__name__}: {taken:.2f} s ({taken / floor:.2f}×) at batch size {size}", flush=True)

    def decode(self, rounds: int = 20, tokens: int = 16) -> None:
        """Short runs in turn, each against the bare run of its round."""
        pairs = [(self.text(), self.text()) for _ in range(8)]
        vector, theirs = (
            fit_icv(self.model, self.tokenizer, pairs),
            peers.steering_vectors(self.model, self.tokenizer, pairs),
        )

        def twin():
            return copy.deepcopy(self.model, {id(weight): weight for weight in self.model.parameters()})

        decaying = SteeringConfig(0.01, rule="norm", decay=ExponentialDecay(0.9))
        entrants = {
            "bare": twin(),
            "bare again": twin(),
            "add": SteeredModelForCausalLM(twin(), SteeringConfig(0.01, rule="add"), vector),
            "norm with decay": SteeredModelForCausalLM(twin(), decaying, vector),
            "steering-vectors": twin(),
        }
        inputs = self.tokenizer(self.text(), return_tensors="pt").to(self.device)
        # On a GPU, a static cache compiles by itself.
        for cache in (None, "static")[: 1 + (self.device.type == "cuda")]:
            options = {
                "max_new_tokens": tokens,
                "min_new_tokens": tokens,
                "do_sample": False,
                "cache_implementation": cache,
            }
            times = defaultdict(list)
            for _ in range(rounds + 2):
                for name, model in list(entrants.items())[: 4 if cache else None]:
                    with theirs.apply(model, multiplier=0.01) if name == "steering-vectors" else nullcontext():
                        times[name].append(self.seconds(partial(model.generate, **inputs, **options)))
            bare = torch.tensor(times.pop("bare")[2:])
            extra = (f"{name} {(torch.tensor(values[2:]) / bare).median() - 1:+.1%}" for name, values in times.items())
            title, each = "Compiled" if cache else "Decoding", bare.median() / tokens * 1000
            print(f"{title}: bare {each:.1f} ms a token; {'; '.join(extra)}", flush=True)

    def probe(self) -> None:
        statements, labels = [self.text() for _ in range(1000)], [number % 2 for number in range(1000)]
        fit_probe(self.model, self.tokenizer, statements[:40], labels[:40])  # for what it imports
        taken = self.seconds(partial(fit_probe, self.model, self.tokenizer, statements, labels))
        print(f"A probe on 1,000 statements: {taken:.1f} s")

    def practice(self) -> None:
        pairs, cuda = [(self.text(), self.text(399), self.text(399)) for _ in range(12)], self.device.type == "cuda"
        if cuda:
            torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() if cuda else 0
        taken = self.seconds(partial(SteeredModelForCausalLM.from_demonstrations, self.model, self.tokenizer, pairs))
        memory = f", {(torch.cuda.max_memory_allocated() - before) / 2**30:.1f} GiB above the weights" if cuda else ""
        print(f"Practice on 12 replies of 400 tokens: {taken:.0f} s{memory}")

    def operators(self) -> None:
        for dtype in (torch.float32, torch.bfloat16):
            for name, settings in {"add": {}, "norm": {"decay": ExponentialDecay(0.9)}}.items():
                block, token = extra_operators(dtype, rule=name, **settings)
                print(f"{name} {list(settings)} in {dtype}: {block:g} operators a block, and {token:g} a token")

    def waits(self) -> None:
        """On a stand-in for a device, which must be a process of its own."""
        command = "from tests.fit.test_on_a_device import on_the_stand_in; on_the_stand_in()"
        subprocess.run([sys.executable, "-c", command], check=True)


def make_tokenizer() -> PreTrainedTokenizerFast:
    vocabulary = {
        token: index
        for index, token in enumerate([*SPECIAL, *WORDS, ".", "true", "false", "Yes", "No", "True", "False"])
    }
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.add_special_tokens(SPECIAL)
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT_TEMPLATE, **names)


def main() -> None:
    parts = ["fit", "decode", "probe", "practice", "operators", "waits"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=parts, help=f"Among {', '.join(parts)}. All by default.")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    disable_progress_bars()
    warnings.simplefilter("ignore")  # a random model learns nothing
    benchmark = Benchmark(arguments.device)
    for part in arguments.parts:
        getattr(benchmark, part)()


if __name__ == "__main__":
    main()
