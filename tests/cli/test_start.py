"""What the command does before it imports the library."""

import subprocess
import sys
from importlib import metadata

import pytest

WITHOUT_THE_LIBRARY = (
    "import sys; sys.modules.update(torch=None, transformers=None); from hf_icv.cli.app import main; main()"
)


@pytest.mark.parametrize(
    ("arguments", "status", "shown"),
    [
        ("--help", 0, "inspect"),
        ("--version", 0, metadata.version("hf-icv")),
        ("probe fit --help", 0, "--no-header"),
        ("fit a.csv", 2, "--model"),
        ("fit a.csv --model m --out o --rule sum", 2, "sum"),
        ("fit --model m --out o", 2, "Give either a FILE"),
    ],
)
def test_help_and_usage_errors_need_no_library(arguments, status, shown):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_THE_LIBRARY, *arguments.split()], capture_output=True, text=True
    )
    assert (done.returncode, shown in done.stdout + done.stderr) == (status, True), done.stderr
    assert "<bool>" not in done.stdout
