"""MkDocs hooks: generate the reference of the commands, and render tables as GitHub does."""

import typer
from typer.cli import get_docs_for_click

from hf_icv.cli.app import app

COMMANDS = "<!-- commands -->"


def on_page_markdown(markdown: str, **_: object) -> str:
    if COMMANDS in markdown:
        command = typer.main.get_command(app)
        reference = get_docs_for_click(obj=command, ctx=typer.Context(command), indent=1, name="hf-icv")
        return markdown.replace(COMMANDS, reference)
    # In a table, GitHub needs a pipe in code to be escaped, and MkDocs would show the backslash.
    return markdown.replace(r"\|", "|")
