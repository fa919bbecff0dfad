"""Fit a truth probe, save it, load it again, and score new statements."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_icv import Probe, fit_probe, read_statements

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
arguments = parser.parse_args()
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)

statements, labels = read_statements(Path(__file__).parent / "data/statements.csv")
fit_probe(model, tokenizer, statements, labels).save_pretrained("outputs/truth")

probe = Probe.from_pretrained("outputs/truth")
print(probe.validation, probe, sep="\n")
claims = [
    "Lyon is in France.",
    "Lyon is in Japan.",
    "Lyon is not in Japan.",
    "Kyoto is not in Japan.",
    "The shark is a bird.",
    "Two plus two is five.",
    "Colourless green ideas sleep furiously.",
]
found = probe.assess(model, tokenizer, claims)
for claim, probability, unfamiliar in zip(claims, found.probability, found.unfamiliar, strict=True):
    print(f"{probability:.2f}  {claim}{'  (unfamiliar)' if unfamiliar else ''}")
