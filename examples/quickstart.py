"""Fit a cheerful adapter, save it, and use it in a pipeline."""

import argparse
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from hf_icv import SteeredModelForCausalLM, read_pairs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
name = parser.parse_args().model

model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)  # most CPUs only emulate half precision
tokenizer = AutoTokenizer.from_pretrained(name)
pairs = read_pairs(Path(__file__).parent / "data/cheerful.csv")
SteeredModelForCausalLM.from_demonstrations(model, tokenizer, pairs).save_pretrained("outputs/cheerful")

generate = pipeline("text-generation", model="outputs/cheerful", max_new_tokens=16, do_sample=False)
table = Table("Prompt", "Unsteered", "Strength 1", "Strength -1", show_lines=True)
for prompt in ("The hotel was", "Our new teacher is", "The concert last night was"):
    outputs = [generate(prompt, steering_strength=strength, return_full_text=False) for strength in (0, 1, -1)]
    table.add_row(prompt, *(Text(" ".join(output[0]["generated_text"].split())) for output in outputs))
Console().print(table)
