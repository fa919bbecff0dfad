"""The commands, and how mistakes are reported."""

import io
import os
import sys
import warnings
from contextlib import nullcontext, redirect_stdout
from typing import Any

import torch
import typer
from safetensors import SafetensorError

from hf_icv.cli import chat, evaluate, export, fit, generate, probe, push, quirky, score, serve
from hf_icv.cli.output import note

_SETTINGS: dict[str, Any] = {"no_args_is_help": True, "add_completion": False, "pretty_exceptions_enable": False}

probe_app = typer.Typer(**_SETTINGS, help=probe.__doc__)
probe_app.command()(probe.fit)
probe_app.command()(score.score)
probe_app.command()(probe.sweep)

quirky_app = typer.Typer(**_SETTINGS, help=quirky.__doc__)
for command in (quirky.data, quirky.train, quirky.run, quirky.sweep):
    quirky_app.command()(command)

app = typer.Typer(
    **_SETTINGS,
    help="""Steer and read language models through their activations.

    Example: hf-icv fit pairs.csv --model HuggingFaceTB/SmolLM2-135M-Instruct --out cheerful""",
)
app.command()(fit.fit)
app.command()(generate.generate)
app.command()(chat.chat)
app.command()(serve.serve)
app.command()(evaluate.evaluate)
app.command()(push.push)
app.command()(export.export)
app.add_typer(probe_app, name="probe")
app.add_typer(quirky_app, name="quirky")


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a result is not lost to a terminal that lacks a character
        sys.stdout.reconfigure(errors="backslashreplace")
    # In a launched job, every process has the same result, and the main one prints it.
    main_process = os.environ.get("RANK", "0") == "0" or "MASTER_ADDR" not in os.environ
    with warnings.catch_warnings(), nullcontext() if main_process else redirect_stdout(io.StringIO()):
        warnings.showwarning = lambda message, *_, **__: note(message, "Warning: ", "bold yellow")
        try:
            app(arguments, prog_name="hf-icv")
        except (ValueError, OSError, ImportError, SafetensorError, torch.OutOfMemoryError) as error:
            note(error, "Error: ", "bold red")
            sys.exit(1)
