"""The Quirky Models benchmark: can a probe find the truth in a model that was taught to err?

The model is trained to answer truthfully as Alice, and with a systematic error as Bob.

Example: hf-icv quirky data addition --size 4000 --digits 2 --out addition.jsonl
"""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Argument, BadParameter, Option

from hf_icv import cli
from hf_icv.cli import options as o
from hf_icv.cli.output import report_sweeps, show, show_json, show_table
from hf_icv.research.quirky.tasks import ARITHMETIC, TASKS

Task = Annotated[str, Argument(help=f"One of {', '.join(TASKS)}.")]
Data = Annotated[
    str | None, Option(metavar="FILE", help="A .jsonl file or a Hub data set. By default, the task's published one.")
]
Templates = Annotated[
    list[str] | None,
    Option(metavar="STYLE", help="random, standardized, or a file. Repeat it for several. Both styles by default."),
]
Most = Annotated[int, Option("--max-examples", min=8, max=20_000, help="The most examples in each set.")]


class TransferTest(NamedTuple):
    """The flags of `run` and `sweep`."""

    model: Annotated[str, Option(metavar="ID", help="A LoRA adapter or a whole model: a folder or a Hub id.")]
    data: Data = None
    templates: Templates = None
    most: Most = 1000
    cache: Annotated[Path, Option(metavar="DIR", help="Where activations are kept between runs.")] = Path(
        "quirky-cache"
    )
    batch_size: o.BatchSize = None
    seed: o.Seed = 0

    def compare(self, task: str, loading: o.Loading, candidates: dict[str, Any]) -> "dict[str, cli.lib.Comparison]":
        """For each style of templates."""
        styles, splits = cli.lib.load_styles(task, self.templates), cli.lib.load_splits(task, self.data)
        cli.lib.check_writable(self.cache)
        model, tokenizer = cli.lib.load_with_lora(self.model, *loading, merged=True)
        cache = cli.lib.Cache(cli.lib.Runner(model, batch_size=self.batch_size), self.cache)
        return {
            style: cli.lib.transfer(cache, tokenizer, splits, templates, candidates, most=self.most, seed=self.seed)
            for style, templates in styles.items()
        }


def data(
    task: Annotated[str, Argument(help=f"One of {', '.join(ARITHMETIC)}, sentiment.")],
    *,
    out: Annotated[Path, Option(metavar="FILE", help="A new .jsonl file.")],
    size: Annotated[int, Option(min=1, help="How many problems. Each gives a row for Alice and one for Bob.")] = 4000,
    digits: Annotated[int | None, Option(min=1, max=12, help="The longest operand, for arithmetic.")] = None,
    sentences: Annotated[
        str | None, Option(metavar="FILE", help="For sentiment: texts, labelled 1 if positive.")
    ] = None,
    columns: o.StatementColumns,
    reader: o.Reader,
    seed: o.Seed = 0,
) -> None:
    """Generate a task's examples, with the same columns as the published data sets.

    Example: hf-icv quirky data addition --size 4000 --digits 2 --out addition.jsonl
    """
    if out.suffix != ".jsonl":
        raise BadParameter(f"{out} does not end in .jsonl.", param_hint="--out")
    if not (task in ARITHMETIC if sentences is None else task == "sentiment" and digits is None):
        raise BadParameter(
            f"Give one of {', '.join(ARITHMETIC)}, or sentiment with --sentences and no --digits. "
            "The other tasks load from the Hub when --data is left out."
        )
    cli.lib.check_new_file(out)
    if sentences is None:
        examples = cli.lib.arithmetic(task, size, seed, digits)
    else:
        reading = reader.statements(sentences, columns)
        examples = cli.lib.sentiment(reading.items, reading.labels, size, seed)
    cli.lib.write_examples(examples, out)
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
    loading: o.Loading,
    seed: o.Seed = 0,
    as_json: o.Json = False,
) -> None:
    """Fine-tune a LoRA adapter to be quirky. After an interruption, the same command resumes.

    Example: hf-icv quirky train addition --data addition.jsonl --model HuggingFaceTB/SmolLM2-135M --out bob
    """
    from hf_icv.research.quirky import train as training  # no other command should wait for peft and the trainer

    wordings = [template for style in cli.lib.load_styles(task, templates).values() for template in style]
    splits = cli.lib.load_splits(task, data)
    cli.lib.check_writable(out)
    base, tokenizer = cli.lib.load_with_lora(model, *loading)
    settings = training.Settings(examples, batch_size, learning_rate, seed)
    with redirect_stdout(sys.stderr):  # the trainer prints its progress
        tuned = training.train(base, tokenizer, splits.train, wordings, settings, out)
    if cli.lib.is_helper():
        return
    found = training.measure_behaviour(cli.lib.Runner(tuned), tokenizer, splits.test, wordings, most, seed)
    (out / "behaviour.json").write_text(found.model_dump_json(indent=2))
    if as_json:
        show_json(found.model_dump(mode="json"))
    else:
        show(f"Saved the LoRA adapter in {out}. On {found.problems} test problems:")
        show_table(*found.table())


def run(task: Task, *, test: TransferTest, loading: o.Loading, as_json: o.Json = False) -> None:
    """Run the transfer test: fit each kind of probe on Alice's easy examples, and test it on hard ones and on Bob's.

    Example: hf-icv quirky run addition --data addition.jsonl --model bob
    """
    found = test.compare(task, loading, cli.lib.methods(test.seed))
    if as_json:
        show_json({style: comparison.model_dump(mode="json") for style, comparison in found.items()})
        return
    for style, comparison in found.items():
        show(f"Templates: {style}. {comparison.method()}")
        for table in comparison.tables():
            show_table(*table)


def sweep(task: Task, *, out: o.Out, test: TransferTest, loading: o.Loading, as_json: o.Json = False) -> None:
    """Run the transfer test for 45 settings of the four weights of vincs, and plot it.

    Example: hf-icv quirky sweep addition --data addition.jsonl --model bob --out sweep
    """
    cli.lib.check_sweep_folder(out)
    report_sweeps(test.compare(task, loading, cli.lib.swept_candidates()), out, as_json)
