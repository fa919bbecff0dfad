"""Stop a model from writing in capitals, with the "remove" rule and with the "cap" rule."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_icv import SteeredModelForCausalLM, read_pairs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
name = parser.parse_args().model

model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
calm = [text for pair in read_pairs(Path(__file__).parent / "data/cheerful.csv") for text in pair]
pairs = [(text, text.upper()) for text in calm]
ways = {"unsteered": model}
for rule in ("remove", "cap"):
    ways[rule] = SteeredModelForCausalLM.from_demonstrations(model, tokenizer, pairs, rule=rule)

for prompt in ("I AM SO ANGRY ABOUT THE", "WARNING! DO NOT OPEN THE", "The train to London leaves at"):
    print(prompt)
    inputs = tokenizer(prompt, return_tensors="pt")
    for way, writer in ways.items():
        output = writer.generate(**inputs, max_new_tokens=14, do_sample=False)
        print(f"  {way}: {tokenizer.decode(output[0, inputs.input_ids.shape[1] :])!r}")
