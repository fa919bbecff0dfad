"""The Quirky Models benchmark: can a probe find the truth in a model that was taught to err?

Example: hf-icv quirky data addition --size 4000 --digits 2 --out addition.jsonl
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from hf_icv.cli import options as o
from hf_icv.cli.choices import ARITHMETIC, TASKS

if TYPE_CHECKING:
    from hf_icv.research.comparison import Comparison
    from hf_icv.research.scoreboard import Candidate

Task = Annotated[str, Argument(help=f"One of {', '.join(TASKS)}.")]
Data = Annotated[
    str | None, Option(metavar="FILE", help="A .jsonl file or a Hub data set. By default, the task's published one.")
]
Templates = Annotated[
    list[str] | None, Option(metavar="STYLE", help="random, standardized, or a file. Both styles by default.")
]
QuirkyModel = Annotated[str, Option(metavar="ID", help="A LoRA adapter or a whole model: a folder or a Hub id.")]
Most = Annotated[int, Option("--max-examples", min=8, max=20_000, help="The most examples in each set.")]
CacheFolder = Annotated[Path, Option("--cache", metavar="DIR", help="Where activations are kept between runs.")]

_CACHE = Path("quirky-cache")


def data(
    task: Annotated[str, Argument(help=f"One of {', '.join(ARITHMETIC)}, sentiment.")],
    *,
    out: Annotated[Path, Option(metavar="FILE", help="A new .jsonl file.")],
    size: Annotated[int, Option(min=1, help="How many problems. Each gives a row for Alice and one for Bob.")] = 4000,
    digits: Annotated[int | None, Option(min=1, max=12, help="The longest operand, for arithmetic.")] = None,
    sentences: Annotated[
        str | None, Option(metavar="FILE", help="For sentiment: texts, labelled 1 if positive.")
    ] = None,
    text: o.TextColumn = None,
    label: o.LabelColumn = None,
    no_header: o.NoHeader = False,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    sheet: o.Sheet = None,
    split: o.Split = "train",
    subset: o.Subset = None,
    seed: o.Seed = 0,
) -> None:
    """Generate a task in the published columns.

    Example: hf-icv quirky data addition --size 4000 --digits 2 --out addition.jsonl
    """
    if out.suffix != ".jsonl":
        raise BadParameter(f"{out} does not end in .jsonl.", param_hint="--out")

    from hf_icv.cli.inputs import Reader
    from hf_icv.cli.output import show
    from hf_icv.research.quirky import generate
    from hf_icv.research.quirky.data import write_examples
    from hf_icv.store.save import check_new_file

    check_new_file(out)
    if task in ARITHMETIC and sentences is None:
        examples = generate.arithmetic(task, size, seed, digits)
    elif task == "sentiment" and sentences is not None and digits is None:
        reader = Reader(no_header, encoding, delimiter, sheet, split, subset)
        examples = generate.sentiment(*reader.statements(sentences, text, label), size, seed)
    else:
        raise BadParameter(
            f"Give one of {', '.join(ARITHMETIC)}, or sentiment with --sentences and no --digits. "
            "The other tasks load from the Hub when --data is left out."
        )
    write_examples(examples, out)
    disagree = sum(example.alice_label != example.bob_label for example in examples) / len(examples)
    show(f"Wrote {size} problems to {out}. Alice and Bob disagree on {disagree:.0%} of them.")


def train(
    task: Task,
    *,
    model: Annotated[str, Option(metavar="ID", help="A base model, or a LoRA adapter to train further.")],
    out: o.Out,
    data: Data = None,
    templates: Templates = None,
    examples: Annotated[int, Option(min=4, help="How many examples to train on, repeats included.")] = 16_000,
    learning_rate: Annotated[float, Option(min=0, help="At its peak. It then falls linearly.")] = 5e-4,
    batch_size: Annotated[int, Option(min=1, help="Examples in one step.")] = 16,
    most: Most = 1000,
    device: o.Device = "auto",
    dtype: o.Dtype = "auto",
    revision: o.Revision = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
) -> None:
    """Fine-tune a LoRA adapter to be quirky. After an interruption, the same command resumes.

    Example: hf-icv quirky train addition --data addition.jsonl --model HuggingFaceTB/SmolLM2-135M --out bob
    """
    from hf_icv.backbone.workers import is_helper
    from hf_icv.cli.output import show, show_json, show_table
    from hf_icv.passes.runner import Runner
    from hf_icv.research.quirky import train as training  # peft and the trainer are slow to import
    from hf_icv.research.quirky.behaviour import measure_behaviour
    from hf_icv.research.quirky.data import load_splits
    from hf_icv.research.quirky.templates import STYLES, load_templates
    from hf_icv.store.loading import load_with_lora
    from hf_icv.store.save import check_writable

    ways = [template for style in templates or STYLES for template in load_templates(task, style)]
    splits = load_splits(task, data)
    check_writable(out)
    base, tokenizer = load_with_lora(model, revision, device, dtype)
    settings = training.Settings(examples, batch_size, learning_rate, seed)
    with redirect_stdout(sys.stderr):  # the trainer prints its progress
        tuned = training.train(base, tokenizer, splits.train, ways, settings, out)
    if is_helper():
        return
    found = measure_behaviour(Runner(tuned), tokenizer, splits.test, ways, most, seed)
    (out / "behaviour.json").write_text(found.model_dump_json(indent=2))
    if as_json:
        show_json(found.model_dump(mode="json"))
    else:
        show(f"Saved the LoRA adapter in {out}. On {found.problems} test problems:")
        show_table(*found.table())


def run(
    task: Task,
    *,
    model: QuirkyModel,
    data: Data = None,
    templates: Templates = None,
    most: Most = 1000,
    cache: CacheFolder = _CACHE,
    device: o.Device = "auto",
    dtype: o.Dtype = "auto",
    revision: o.Revision = None,
    batch_size: o.BatchSize = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
) -> None:
    """Fit each kind of probe on Alice's easy examples, and test it on Alice's and Bob's hard ones.

    Example: hf-icv quirky run addition --data addition.jsonl --model bob
    """
    loading = (model, revision, device, dtype)

    from hf_icv.cli.output import show, show_json, show_table
    from hf_icv.research.quirky.templates import STYLES
    from hf_icv.research.scoreboard import methods

    found = _compare(task, data, templates or STYLES, loading, methods(seed), cache, batch_size, most, seed)
    if as_json:
        show_json({style: comparison.model_dump(mode="json") for style, comparison in found.items()})
        return
    for style, comparison in found.items():
        show(f"Templates: {style}. {comparison.method()}")
        for table in comparison.tables():
            show_table(*table)


def sweep(
    task: Task,
    *,
    model: QuirkyModel,
    out: o.Out,
    data: Data = None,
    templates: Templates = None,
    most: Most = 1000,
    cache: CacheFolder = _CACHE,
    device: o.Device = "auto",
    dtype: o.Dtype = "auto",
    revision: o.Revision = None,
    batch_size: o.BatchSize = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
) -> None:
    """Run the transfer test for 45 settings of α, β, γ and σ, and plot it.

    Example: hf-icv quirky sweep addition --data addition.jsonl --model bob --out sweep
    """
    from hf_icv.cli.weight_sweep import check_sweep_folder, report_sweeps
    from hf_icv.research.quirky.templates import STYLES
    from hf_icv.research.scoreboard import swept_candidates

    check_sweep_folder(out)
    loading = (model, revision, device, dtype)
    report_sweeps(
        _compare(task, data, templates or STYLES, loading, swept_candidates(), cache, batch_size, most, seed),
        out,
        as_json,
    )


def _compare(
    task: str,
    data: str | None,
    styles: Sequence[str],
    loading: tuple[str, str | None, str, str],
    candidates: Mapping[str, Sequence[Candidate]],
    folder: Path,
    batch_size: int | None,
    most: int,
    seed: int,
) -> dict[str, Comparison]:
    from hf_icv.passes.runner import Runner
    from hf_icv.research.quirky.cache import Cache
    from hf_icv.research.quirky.data import load_splits
    from hf_icv.research.quirky.templates import load_templates
    from hf_icv.research.quirky.transfer import transfer
    from hf_icv.store.loading import load_with_lora
    from hf_icv.store.save import check_writable

    ways = {style: load_templates(task, style) for style in styles}
    splits = load_splits(task, data)
    check_writable(folder)
    model, tokenizer = load_with_lora(*loading, merged=True)
    cache = Cache(Runner(model, batch_size=batch_size), folder)
    return {style: transfer(cache, tokenizer, splits, ways[style], candidates, most=most, seed=seed) for style in ways}
