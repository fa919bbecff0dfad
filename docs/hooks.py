"""MkDocs hooks: generate the reference of the commands, render tables as GitHub does, and keep --strict strict."""

import logging

import typer
from typer.cli import get_docs_for_click

from hf_icv.cli.app import app

COMMANDS = "<!-- commands -->"


def on_startup(**_: object) -> None:
    """--quiet drops warnings before --strict can count them, so a broken link would pass."""
    log = logging.getLogger("mkdocs")
    log.setLevel(min(log.level, logging.WARNING))


def on_page_markdown(markdown: str, **_: object) -> str:
    if COMMANDS in markdown:
        command = typer.main.get_command(app)
        reference = get_docs_for_click(obj=command, ctx=typer.Context(command), indent=1, name="hf-icv")
        return markdown.replace(COMMANDS, reference)
    # In a table, GitHub needs a pipe in code to be escaped, and MkDocs would show the backslash.
    return markdown.replace(r"\|", "|")
