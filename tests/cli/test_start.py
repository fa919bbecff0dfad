"""What the command does before it imports the library."""

import subprocess
import sys
from importlib import metadata
from typing import get_args

import pytest

from hf_icv.cli import options
from hf_icv.evaluation.judges import TOPIC_MODEL
from hf_icv.export.adapter import Format
from hf_icv.passes.capture import Read
from hf_icv.runtime.decay import SCHEDULES
from hf_icv.runtime.settings import Tokens

SLOW_TO_IMPORT = "torch transformers peft sklearn scipy pandas pyarrow datasets openpyxl matplotlib accelerate"
WITHOUT_THE_LIBRARY = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({SLOW_TO_IMPORT.split()}))
runpy.run_module("hf_icv", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("arguments", "status", "shown"),
    [
        ("--help", 0, "inspect"),
        ("--version", 0, metadata.version("hf-icv")),
        ("probe fit --help", 0, "--no-header"),
        ("fit a.csv", 2, "--model"),
        ("fit a.csv --model m --out o --rule sum", 2, "sum"),
        ("fit --model m --out o", 2, "Give either a FILE"),
        ("fit a.csv --model m --out o --decay step:3 --layers 5-2", 2, "'5-2' is not a block"),
        ("generate a Hi --decay fast", 2, "'fast' is not"),
        ("generate a Hi --decay step:3 --chat-template-kwargs no", 2, "'no' is not"),
        ("inspect a --model m", 2, "--model is for a file"),
        ("evaluate a --plot a.txt", 2, "Name a .png"),
        ("probe sweep a.csv --model m --out o --answers no yes", 2, "--answers belong"),
        ("quirky data sciq --out a.jsonl", 2, "Give one of"),
    ],
)
def test_help_and_usage_errors_need_no_library(arguments, status, shown):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_THE_LIBRARY, *arguments.split()], capture_output=True, text=True
    )
    assert (done.returncode, shown in done.stdout + done.stderr) == (status, True), done.stderr
    assert "<bool>" not in done.stdout


def test_what_help_repeats_is_the_librarys_own():
    for copy, own in ((options.Read, Read), (options.Tokens, Tokens), (options.Format, Format)):
        assert get_args(copy) == get_args(own)
    assert list(options.DECAYS) == list(SCHEDULES)
    assert options.TOPIC_MODEL == TOPIC_MODEL
