"""Run the docs' Python snippets and `hf-icv` lines, against a Hub on loopback with tiny models under the real names.

python -m tests.docs.pages PAGE ...
"""

import os
import re
import shlex
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification

from hf_icv import read_pairs
from hf_icv.cli.app import main
from hf_icv.evaluation.tasks import NEW_TOKENS
from hf_icv.fit import unlooping
from hf_icv.fit.methods import choices, preference
from hf_icv.fit.methods.practice import method as practice
from hf_icv.fit.prompts import REPLY_TOKENS
from hf_icv.maths import pooling
from hf_icv.probes.answer import fit as answers
from tests.support.hub import ROOT, Hub
from tests.support.tiny import make_model, make_tokenizer

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
OTHER_KINDS = {"google/flan-t5-base": "make_t5", "HuggingFaceTB/SmolVLM-256M-Instruct": "make_llava"}


def follow(*pages):
    # The pages must run. How well they fit is tested elsewhere, and would take most of the time.
    practice.Imitation = partial(practice.Imitation, steps=2)
    preference._STEPS = choices._STEPS = pooling._STEPS = 2
    unlooping._TOKENS = choices._KEPT_TOKENS = 8
    answers.is_right = lambda question, *_: len(question) % 2 == 0  # a random model knows nothing
    for limits in (NEW_TOKENS, REPLY_TOKENS):
        limits.update(dict.fromkeys(limits, 8))
    home = Path.cwd()
    for page in pages:
        (folder := home / Path(page).stem).mkdir()
        (folder / "examples").symlink_to(ROOT / "examples")
        os.chdir(folder)
        names = {"__name__": "__main__"}
        for language, code in re.findall(r"^```(python|sh)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S):
            if language == "python":
                exec(compile(code, page, "exec"), names)
                print("ran a snippet of", page)
            # These train for long, or wait for someone, and have tests of their own.
            for line in re.findall(r"^hf-icv (?!quirky|serve|chat)(.*)", code, re.M):
                try:
                    main(shlex.split(line))
                except SystemExit as stopped:
                    if stopped.code:
                        raise
                print("ran a command of", page)


def make_judge(config):
    """A classifier that knows the cheerful pairs, since steering may never change a random one's verdicts."""
    judge = AutoModelForSequenceClassification.from_config(config)
    pairs = read_pairs(ROOT / "examples/data/cheerful.csv")
    inputs = make_tokenizer()([text for pair in pairs for text in pair], padding=True, return_tensors="pt")
    optimiser = torch.optim.Adam(judge.parameters(), 3e-3)
    for _ in range(20):
        optimiser.zero_grad()
        judge(**inputs, labels=torch.tensor([0, 1] * len(pairs))).loss.backward()
        optimiser.step()
    return judge


def run_pages(pages, scratch):
    model = make_model(num_hidden_layers=5, max_position_embeddings=1024, id2label={0: "NEGATIVE", 1: "POSITIVE"})
    with Hub() as hub:
        for ids, hosted in ((MODELS, model), ([JUDGE], make_judge(model.config))):
            hosted.save_pretrained(scratch / "hosted")
            make_tokenizer(chat=True).save_pretrained(scratch / "hosted")
            for repo_id in ids:
                hub.host(repo_id, scratch / "hosted")
        for repo_id, make in OTHER_KINDS.items():
            if any(repo_id in (ROOT / page).read_text() for page in pages):
                from tests.support import kinds  # which needs Pillow, and the wheel is checked without it

                kinds.saved(scratch / repo_id, *getattr(kinds, make)())
                hub.host(repo_id, scratch / repo_id)
        try:
            return hub.run(follow, *pages, home=scratch / "home").stdout
        finally:
            hub.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(*re.findall(r"^ran a .*", run_pages(sys.argv[1:], Path(scratch)), re.M), sep="\n")
