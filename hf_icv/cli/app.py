"""The commands, and how mistakes are reported."""

import sys
import warnings
from typing import Any

import torch
import typer

from hf_icv.cli import evaluate, fit, generate, probe, push
from hf_icv.cli.output import note

_SETTINGS: dict[str, Any] = {"no_args_is_help": True, "add_completion": False, "pretty_exceptions_enable": False}

probe_app = typer.Typer(**_SETTINGS, help=probe.__doc__)
probe_app.command()(probe.fit)
probe_app.command()(probe.score)

app = typer.Typer(
    **_SETTINGS,
    help="""Steer and read language models through their activations.

    Example: hf-icv fit pairs.csv --model HuggingFaceTB/SmolLM2-135M-Instruct --out cheerful""",
)
app.command()(fit.fit)
app.command()(generate.generate)
app.command()(evaluate.evaluate)
app.command()(push.push)
app.add_typer(probe_app, name="probe")


def main(arguments: list[str] | None = None) -> None:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(message, "Warning: ", "bold yellow")
        try:
            app(arguments, prog_name="hf-icv")
        except (ValueError, OSError, ImportError, torch.OutOfMemoryError) as error:
            note(error, "Error: ", "bold red")
            sys.exit(1)
