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

chat = pipeline("text-generation", model=model, tokenizer=tokenizer, max_new_tokens=8, do_sample=False)
questions, answers = [], []
for country in ("Croatia", "Uruguay", "Ethiopia", "Qatar", "Tuvalu", "Palau", "Burundi", "Belize", "Nauru", "Lesotho"):
    questions.append(f"What is the capital of {country}?")
    # Start the reply for the model, because one this small would often decline to answer.
    turns = [
        {"role": "user", "content": questions[-1]},
        {"role": "assistant", "content": f"The capital of {country} is"},
    ]
    answers.append(chat(turns)[0]["generated_text"][-1]["content"].partition(".")[0] + ".")

found = probe.assess(model, tokenizer, zip(questions, answers, strict=True))
for answer, probability, unfamiliar in zip(answers, found.probability, found.unfamiliar, strict=True):
    print(f"P(right) {probability:.2f}{', unfamiliar' if unfamiliar else ''}: {answer}")
