"""Fit a probe on right and wrong answers, and let it check a chat model's own replies."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from hf_icv import fit_probe, read_statements

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
arguments = parser.parse_args()
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)

pairs, labels = read_statements(Path(__file__).parent / "data/answers.csv")  # [(question, answer), ...]
probe = fit_probe(model, tokenizer, pairs, labels)

countries = ["Croatia", "Uruguay", "Ethiopia", "Qatar", "Tuvalu", "Palau", "Burundi", "Belize", "Nauru", "Lesotho"]
questions = [f"What is the capital of {country}?" for country in countries] + ["Why is the sky blue?"]
chat = pipeline("text-generation", model=model, tokenizer=tokenizer, max_new_tokens=24, do_sample=False)
replies = [chat([{"role": "user", "content": text}])[0]["generated_text"][-1]["content"] for text in questions]
answers = [reply.partition(". ")[0] for reply in replies]  # one sentence, like those that it was fitted on

found = probe.assess(model, tokenizer, zip(questions, answers, strict=True))
for answer, probability, unfamiliar in zip(answers, found.probability, found.unfamiliar, strict=True):
    print(f"P(right) {probability:.2f}{', unfamiliar' if unfamiliar else ''}: {answer}")
