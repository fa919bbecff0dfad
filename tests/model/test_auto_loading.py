"""`import hf_icv` is light, and still lets transformers load an adapter, whichever is imported first."""

import subprocess
import sys

import pytest

from tests.support.tiny import steer

LOADS = {
    "a pipeline": "import hf_icv; from transformers import pipeline; m = pipeline('text-generation', FOLDER).model",
    "after peft": "import hf_icv, peft, transformers as t; m = t.AutoModelForCausalLM.from_pretrained(FOLDER)",
    "transformers first": (
        "from transformers import AutoModelForCausalLM as A, AutoTokenizer as T; import hf_icv\n"
        "assert T.from_pretrained(FOLDER).chat_template; m = A.from_pretrained(FOLDER)"
    ),
    "a config of one's own": (
        "import transformers as t; from hf_icv import SteeringConfig\n"
        "m = t.AutoModelForCausalLM.from_pretrained(FOLDER, config=SteeringConfig(2))"
    ),
}


def run(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_the_import_loads_neither_torch_nor_transformers():
    assert run("import sys, hf_icv; print({'torch', 'transformers'} & sys.modules.keys())") == "set()"


@pytest.mark.slow
@pytest.mark.parametrize("code", LOADS.values(), ids=LOADS)
def test_the_auto_classes_load_an_adapter(saved_model, tmp_path, code):
    steer(saved_model).save_pretrained(tmp_path)
    assert run(f"FOLDER = {str(tmp_path)!r}\n{code}\nprint(type(m).__name__)") == "SteeredModelForCausalLM"
