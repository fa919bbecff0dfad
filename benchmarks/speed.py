"""Speed beside the peers and the plain ways, interleaved, as medians. Run it on an idle machine.

make .venv-peers
PYTHONPATH=.venv-peers .venv/bin/python -m benchmarks.speed --yelp DIR [PART ...]
"""

import argparse
import copy
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import torch
from concept_erasure import LeaceEraser
from huggingface_hub.utils import disable_progress_bars

from benchmarks import peers
from benchmarks.manners import pairs_of
from benchmarks.tasks import MEDIUM, SMALL, TASKS, YELP_HELP, load
from hf_icv import (
    ConceptProbe,
    ExponentialDecay,
    ProbeMonitor,
    SteeredModelForCausalLM,
    SteeringConfig,
    VincsFitter,
    fit_icv,
)
from hf_icv.fit import trainees
from hf_icv.passes.capture import capture
from hf_icv.passes.runner import Runner
from hf_icv.probes.truth.statements import encode_contrasts
from hf_icv.probes.truth.templates import STYLES
from hf_icv.research.scoreboard import SWEPT_WEIGHTS

PREAMBLE = "The following is one of many short reviews that customers left about a local business last year. " * 6


def race(title: str, entrants: Mapping[str, Callable[[], object]], rounds: int) -> None:
    """Print each entrant's median time, and its ratio to the first one's."""
    times = defaultdict(list)
    for _ in range(rounds):
        for name, run in entrants.items():
            started = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - started)
    medians = {name: statistics.median(values) for name, values in times.items()}
    first = next(iter(medians.values()))
    print(f"{title}: {'; '.join(f'{n} {t:.2f} s ({t / first:.2f}×)' for n, t in medians.items())}", flush=True)


def fitting(yelp: Path, shared: bool = False) -> None:
    (model, tokenizer), pairs = load(SMALL), TASKS["smol-positive"].pairs(yelp, 128)
    prompt = tokenizer.decode(tokenizer(PREAMBLE).input_ids[:100]) + "\n" if shared else ""
    pairs, padded = [(prompt + source, prompt + target) for source, target in pairs], peers.padded(tokenizer)
    entrants = {
        "hf_icv": lambda: fit_icv(model, tokenizer, pairs, method="pca"),
        "repeng": lambda: peers.repeng(model, padded, pairs),
        "steering-vectors": lambda: peers.steering_vectors(model, padded, pairs),
    }
    race("Fit after a shared prompt" if shared else "Fit", entrants, rounds=1 if shared else 3)


def recipe(yelp: Path) -> None:
    pairs, fit = TASKS["smol-positive"].pairs(yelp), partial(SteeredModelForCausalLM.from_demonstrations, *load(SMALL))
    race("16 pairs, calibrated", {"closed form": lambda: fit(pairs, method="mean"), "default": lambda: fit(pairs)}, 1)


def practice(yelp: Path) -> None:
    fits = {
        name: partial(SteeredModelForCausalLM.from_demonstrations, *load(name), pairs_of("pirate"))
        for name in (SMALL, MEDIUM)
    }
    race("Practice on 12 chat pairs", fits, rounds=1)


def probing(yelp: Path) -> None:
    model, tokenizer = load(SMALL)
    statements = [source for source, _ in TASKS["smol-positive"].pairs(yelp, 64)]
    texts = [
        way.fill(text) + answer for text in statements for way in STYLES["default"] for answer in (" false", " true")
    ]
    texts.sort(key=lambda text: len(tokenizer(text).input_ids))

    def ours() -> None:
        runner = Runner(model)
        contrasts = encode_contrasts(tokenizer, statements, STYLES["default"], False, runner.layout)
        list(capture(runner, contrasts, range(model.config.num_hidden_layers), "last"))

    @torch.no_grad()
    def plain() -> None:
        for first in range(0, len(texts), 32):
            inputs = tokenizer(texts[first : first + 32], padding=True, return_tensors="pt")
            model.base_model(**inputs, output_hidden_states=True, use_cache=False)

    race("Probe capture", {"hf_icv": ours, "length-sorted batches with no head": plain}, rounds=3)


def decoding(yelp: Path, rounds: int = 40, tokens: int = 8) -> None:
    """Short runs in turn, each against the bare run of its round, since the differences are below the drift."""
    from repeng import ControlModel

    (bare, tokenizer), pairs = load(SMALL), TASKS["smol-positive"].pairs(yelp)
    vector, padded = fit_icv(bare, tokenizer, pairs), peers.padded(tokenizer)

    def twin():
        """Other modules on the same weights, so that where those lie in memory plays no part."""
        return copy.deepcopy(bare, {id(weight): weight for weight in bare.parameters()})

    added = SteeredModelForCausalLM(twin(), SteeringConfig(0.01, rule="add"), vector)
    normed = SteeredModelForCausalLM(twin(), SteeringConfig(0.01, decay=ExponentialDecay(0.9)), vector)
    sample = torch.randn(len(layers := list(vector.directions)), 8, bare.config.hidden_size)
    start, unit, build = trainees.low_rank(layers, sample, seed=0)
    low_rank = SteeredModelForCausalLM(twin(), SteeringConfig(), build(start * unit))
    hooked, theirs = twin(), peers.steering_vectors(bare, padded, pairs)
    control = peers.repeng(bare, padded, pairs)
    controlled = ControlModel(twin(), list(control.directions))
    controlled.set_control(control, 0.01, normalize=True)
    entrants: dict[str, tuple[object, Callable[[], AbstractContextManager]]] = {
        "bare": (bare, nullcontext),
        "bare again": (twin(), nullcontext),
        "add": (added, nullcontext),
        "norm with decay": (normed, nullcontext),
        "low-rank": (low_rank, nullcontext),
        "adapters off": (added, added.disable_adapter),
        "steering-vectors": (hooked, lambda: theirs.apply(hooked, multiplier=0.01)),
        "repeng": (controlled, nullcontext),
    }
    inputs, times = tokenizer("Well", return_tensors="pt"), defaultdict(list)
    for _ in range(rounds):
        for name, (model, context) in entrants.items():
            with context():
                started = time.perf_counter()
                model.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False)
                times[name].append(time.perf_counter() - started)
    print_extra_times("Decoding", times, tokens)


def monitoring(yelp: Path, rounds: int = 24, tokens: int = 24) -> None:
    """As `decoding`, with four probes at blocks of their own."""
    (model, tokenizer), probes = load(MEDIUM), {}
    for layer in (4, 8, 12, 16):
        probe = probes[str(layer)] = ConceptProbe.from_pretrained(Path(__file__).parents[1] / "model_cards/medical")
        probe.stored = probe.stored.having(layer=layer)
    inputs, times = tokenizer("Well", return_tensors="pt"), defaultdict(list)
    for _ in range(rounds):
        for name in ("bare", "four probes", "bare again"):
            started = time.perf_counter()
            with ProbeMonitor(model, probes) if name == "four probes" else nullcontext() as monitor:
                options = {"stopping_criteria": [] if monitor is None else [monitor], "do_sample": False}
                model.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens, **options)
            times[name].append(time.perf_counter() - started)
    print_extra_times("Monitoring", times, tokens)


def print_extra_times(title: str, times: dict[str, list[float]], tokens: int) -> None:
    reference = torch.tensor(times.pop("bare"))
    extra = (f"{name} {(torch.tensor(values) / reference).median() - 1:+.1%}" for name, values in times.items())
    print(f"{title}: bare {reference.median() / tokens * 1000:.1f} ms a token; {'; '.join(extra)}", flush=True)


def dense_vincs(x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The equations as they stand, in float32: `concept-erasure`, four dense terms, and `eigh`."""
    n, k, _, d = x.shape
    cells = torch.eye(2 * k).repeat(n, 1)
    x = LeaceEraser.fit(x.view(-1, d), cells, constrain_cov_trace=False)(x)
    centroids = x.mean(dim=1)
    negative, positive = (centroids - centroids.mean(dim=0)).unbind(dim=1)
    variance = (negative.T @ negative + positive.T @ positive) / (2 * n - 2)
    cross = negative.T @ positive / (2 * n - 2)
    spread = (x - centroids[:, None]).view(-1, d)
    gap = (2 * labels - 1) @ (centroids[:, 1] - centroids[:, 0]) / n
    matrix = variance - spread.T @ spread / (n * (k - 1)) - cross - cross.T + 128 * torch.outer(gap, gap)
    return torch.linalg.eigh(matrix).eigenvectors[:, -1]


def vincs(yelp: Path, n: int = 1000, k: int = 4, d: int = 4096) -> None:
    """Synthetic activations with a decaying spectrum, offsets for template and choice, and a truth direction."""
    torch.manual_seed(0)
    labels, spread = torch.arange(n).float() % 2, (1 + torch.arange(d)) ** -0.5
    x = (torch.randn(n, 1, 1, d) + 0.5 * torch.randn(n, k, 2, d) + torch.randn(k, 2, d)) * spread + torch.randn(d)
    x += (2 * labels - 1).view(n, 1, 1, 1) * torch.tensor([-1.0, 1.0]).view(2, 1) * torch.randn(d) * 0.5 / d**0.5
    found = {}

    def sweep() -> None:
        fitter = VincsFitter(d).update(x, labels)
        for weights in SWEPT_WEIGHTS:
            fitter.direction(**weights._asdict())

    entrants = {
        "hf_icv": lambda: found.update(ours=VincsFitter(d).update(x, labels).direction()),
        "dense": lambda: found.update(dense=dense_vincs(x, labels)),
        "hf_icv, 45 settings": sweep,
    }
    race("VINC-S", entrants, rounds=3)
    print(f"  |cos| between the two directions: {abs(found['ours'] @ found['dense']):.5f}")


PARTS = {
    "fit": fitting,
    "shared-prompt": lambda yelp: fitting(yelp, shared=True),
    "recipe": recipe,
    "practice": practice,
    "probe": probing,
    "decode": decoding,
    "monitor": monitoring,
    "vincs": vincs,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"Among {', '.join(PARTS)}. All by default.")
    parser.add_argument("--yelp", type=Path, required=True, help=YELP_HELP)
    arguments = parser.parse_args()
    disable_progress_bars()
    for part in arguments.parts:
        PARTS[part](arguments.yelp)
