"""Put the commands together, and report mistakes."""

import io
import os
import re
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from functools import wraps
from importlib import metadata
from inspect import Parameter, Signature, getdoc, signature
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from hf_icv import cli
from hf_icv.cli import adapters, chat, explain, fit, generate, inspect, probe, quirky, scoring, serve
from hf_icv.cli.output import note

_ABOUT = """Steer and read language models through their activations.

An ID is a folder or a Hub id. A FILE of texts is a file or the id of a Hub data set.

Example: hf-icv fit pairs.csv --model HuggingFaceTB/SmolLM2-135M-Instruct --out cheerful"""


class _BareFlags:
    """A flag takes no value, so help should not show it with <bool>."""

    def get_params(self, ctx: Any) -> Any:
        parameters = super().get_params(ctx)  # type: ignore[misc]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return parameters


class _Command(_BareFlags, TyperCommand): ...


class _Group(_BareFlags, TyperGroup): ...


def _with_shared_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each field of a `NamedTuple` parameter as a flag, and give the command the tuple."""
    flags: list[Parameter] = []
    shared = {}
    for name, parameter in signature(command, eval_str=True).parameters.items():
        if hasattr(parameter.annotation, "_fields"):
            shared[name] = parameter.annotation
            flags += signature(parameter.annotation).parameters.values()
        else:
            flags.append(parameter)

    @wraps(command)
    def run(**given: Any) -> None:
        tuples = {name: kind(*map(given.pop, kind._fields)) for name, kind in shared.items()}
        command(**given, **tuples)

    run.__signature__ = Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags])  # type: ignore[attr-defined]
    run.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return run


def _group(about: str | None, *commands: Callable[..., None]) -> typer.Typer:
    group = typer.Typer(
        cls=_Group, help=about, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )
    for command in commands:
        paragraphs = re.sub(r"(?<=\S)\n(?=\S)", " ", getdoc(command) or "")  # so that they wrap at the terminal's width
        group.command(command.__name__.rstrip("_"), cls=_Command, help=paragraphs)(_with_shared_flags(command))
    return group


app = _group(
    _ABOUT,
    fit.fit,
    fit.import_,
    generate.generate,
    chat.chat,
    serve.serve,
    adapters.evaluate,
    explain.explain,
    inspect.inspect,
    adapters.push,
    adapters.export,
)
app.add_typer(_group(probe.__doc__, probe.fit, probe.examples, scoring.score, probe.sweep), name="probe")
app.add_typer(_group(quirky.__doc__, quirky.data, quirky.train, quirky.run, quirky.sweep), name="quirky")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"hf-icv {metadata.version('hf-icv')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None: ...


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a result is not lost to a terminal that lacks a character
        sys.stdout.reconfigure(errors="backslashreplace")
    # In a launched job, every process has the same result, and the main one prints it.
    main_process = os.environ.get("RANK", "0") == "0" or "MASTER_ADDR" not in os.environ
    with warnings.catch_warnings(), nullcontext() if main_process else redirect_stdout(io.StringIO()):
        warnings.showwarning = lambda message, *_, **__: note(message, "Warning: ", "bold yellow")
        try:
            app(arguments, prog_name="hf-icv")
        except Exception as error:
            if not isinstance(error, cli.lib.MISTAKES):
                raise
            note(error, "Error: ", "bold red")
            sys.exit(1)
