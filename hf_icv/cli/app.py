"""The commands, and how mistakes are reported."""

import io
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from importlib import metadata
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from hf_icv.cli import chat, evaluate, export, fit, generate, inspect, probe, push, quirky, score, serve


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


def _group(about: str | None, *commands: Callable[..., None]) -> typer.Typer:
    group = typer.Typer(
        cls=_Group, help=about, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )
    for command in commands:
        group.command(cls=_Command)(command)
    return group


def _show_version(asked: bool) -> None:
    if asked:
        print(f"hf-icv {metadata.version('hf-icv')}")
        raise typer.Exit


_ABOUT = """Steer and read language models through their activations.

Example: hf-icv fit pairs.csv --model HuggingFaceTB/SmolLM2-135M-Instruct --out cheerful"""

app = _group(
    _ABOUT,
    fit.fit,
    generate.generate,
    chat.chat,
    serve.serve,
    evaluate.evaluate,
    inspect.inspect,
    push.push,
    export.export,
)
app.add_typer(_group(probe.__doc__, probe.fit, score.score, probe.sweep), name="probe")
app.add_typer(_group(quirky.__doc__, quirky.data, quirky.train, quirky.run, quirky.sweep), name="quirky")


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
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="hf-icv")
        except Exception as error:
            from hf_icv.cli.output import MISTAKES, note

            if not isinstance(error, MISTAKES):
                raise
            note(error, "Error: ", "bold red")
            sys.exit(1)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    """Not through the library, which may be in the middle of its import."""
    print(
        "Warning:",
        "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(message)),
        file=sys.stderr,
    )
