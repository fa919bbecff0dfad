"""Strong steering ruins a long text. With a decay, the first tokens set the style and the rest stay fluent."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from hf_icv import ExponentialDecay, SteeredModelForCausalLM, read_pairs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
arguments = parser.parse_args()
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)

pairs = read_pairs(Path(__file__).parent / "data/cheerful.csv")
steered = SteeredModelForCausalLM.from_demonstrations(model, tokenizer, pairs)

inputs = tokenizer("Here is my review of the museum. It was", return_tensors="pt")
for name, processors in (("constant", []), ("decaying", [ExponentialDecay(0.9, floor=0.2)])):
    set_seed(0)
    output = steered.generate(
        **inputs,
        steering_strength=2.0,
        logits_processor=processors,
        max_new_tokens=100,
        do_sample=True,
        temperature=0.7,
    )
    print(f"{name}: {tokenizer.decode(output[0], skip_special_tokens=True)!r}\n")
