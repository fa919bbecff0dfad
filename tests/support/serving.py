"""`hf-icv serve` in a process of its own, on a tiny chat model."""

import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import openai
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_icv import LinearDecay, SteeredModelForCausalLM, SteeringConfig, fit_probe
from tests.support.concepts import fit_digits
from tests.support.puppet import Puppet
from tests.support.tiny import LABELS, STATEMENTS, make_model, make_tokenizer, make_vector

MARKUP = "<img src=x onerror=\"document.title='run'\"> **bold** ${7*7} {{7}} $x^2$"
ADAPTERS = {
    "plain": SteeringConfig(rule="add", description=MARKUP),
    "fading": SteeringConfig(rule="norm", decay=LinearDecay(6)),
    "gated": SteeringConfig(),
}


@dataclass
class Shelf:
    """A base, adapters and probes in a folder, and what `generate` makes of them."""

    folder: Path

    def __post_init__(self):
        model = make_model(max_position_embeddings=4096, eos_token_id=2)
        # At temperature 0 it writes printable characters alone, and ends only if a logit_bias makes it.
        model.lm_head.weight.data[:7] = 0
        model.save_pretrained(self.folder / "base")
        make_tokenizer(chat=True).save_pretrained(self.folder / "base")
        model = AutoModelForCausalLM.from_pretrained(self.folder / "base")
        self.tokenizer = AutoTokenizer.from_pretrained(self.folder / "base")
        digits = fit_digits(model, self.tokenizer)
        digits.save_pretrained(self.folder / "digits")
        fit_probe(model, self.tokenizer, STATEMENTS, LABELS).save_pretrained(self.folder / "truth")
        for seed, (name, config) in enumerate(ADAPTERS.items()):
            steered = SteeredModelForCausalLM(model, config, make_vector(seed))
            steered.set_gate(digits if name == "gated" else None)
            steered.save_pretrained(self.folder / name)
            steered.unload()
        self.steered = SteeredModelForCausalLM.from_pretrained(model, self.folder / "plain", "plain")
        for name in ("fading", "gated"):
            self.steered.load_adapter(self.folder / name, name)

    def ids(self, *names):
        return [str(self.folder / name) for name in names]

    def reply(self, prompt, strengths, new_tokens, decay=None):
        if isinstance(prompt, str):
            ids = self.tokenizer(prompt).input_ids
        else:
            ids = self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        options = {"steering_strength": strengths, "logits_processor": [decay] if decay else None}
        output = self.steered.generate(torch.tensor([ids]), max_new_tokens=new_tokens, do_sample=False, **options)
        return self.tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True)


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    url: str

    @property
    def puppet(self):
        return Puppet(str(self.log.parent))

    def client(self, key="none", kind=openai.OpenAI):
        return kind(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120)


@contextmanager
def serving(log, *arguments, missing=(), puppet=False):
    """The libraries in `missing` cannot be imported there, as if they were not installed."""
    strings = f"from {Puppet.__module__} import Puppet; {Puppet(str(log.parent))!r}.install(); " * puppet
    start = f"import sys; sys.modules.update({dict.fromkeys(missing)}); {strings}import hf_icv.__main__"
    command = [sys.executable, "-c", start, "serve", "--port", "0", "--device", "cpu", *arguments]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            wait_until(lambda: process.poll() is not None or "OpenAI API" in log.read_text())
            assert process.poll() is None, log.read_text()
            yield Server(process, log, re.search(r"OpenAI API .*at (\S+)/v1", log.read_text())[1])
        finally:
            process.kill()


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
