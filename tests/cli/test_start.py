"""What the command does before it imports the library."""

import subprocess
import sys
from importlib import metadata
from typing import get_args

import pytest

from hf_icv.evaluation.judges import TOPIC_MODEL
from hf_icv.export.adapter import Format
from hf_icv.fitting.methods import RecipeMethod
from hf_icv.models.capture import Read
from hf_icv.probes.config import MethodOrAuto
from hf_icv.research.quirky.generate import ARITHMETIC
from hf_icv.research.quirky.tasks import TASKS
from hf_icv.steering.rules import RuleName
from hf_icv.steering.settings import Tokens
from hf_icv_cli import choices

WITHOUT_THE_LIBRARY = "import sys; sys.modules.update(torch=None, hf_icv=None); from hf_icv_cli.app import main; main()"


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


def test_the_choices_are_the_librarys():
    ours = choices.RecipeMethod, choices.Read, choices.RuleName, choices.Tokens, choices.MethodOrAuto, choices.Format
    assert list(map(get_args, ours)) == list(
        map(get_args, (RecipeMethod, Read, RuleName, Tokens, MethodOrAuto, Format))
    )
    assert (TOPIC_MODEL, (*ARITHMETIC,), (*TASKS,)) == (choices.TOPIC_MODEL, choices.ARITHMETIC, choices.TASKS)
