"""Fit a probe for medical questions, show which tokens it detects, and let it decide when an adapter acts."""

import argparse
from pathlib import Path

import rich
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from hf_icv import fit_concept_probe, read_statements

HERE = Path(__file__).parent
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--adapter", default=str(HERE.parent / "model_cards/pirate"))
arguments = parser.parse_args()
steered, tokenizer = (
    AutoModelForCausalLM.from_pretrained(arguments.adapter),
    AutoTokenizer.from_pretrained(arguments.adapter),
)
model = steered.get_base_model()

probe = fit_concept_probe(model, tokenizer, *read_statements(HERE / "data/medical.csv"), name="medical")
rich.print(probe.score_tokens(model, tokenizer, "We sailed to Crete, where I caught bronchitis, and then flew home."))

steered.set_gate(probe)
steered.save_pretrained("outputs/ships-doctor")
chat = pipeline("text-generation", model="outputs/ships-doctor", max_new_tokens=24, do_sample=False)
for question in ("What causes hiccups?", "What causes thunder?", "Should I put ice on a sprain?", "Who wrote Emma?"):
    turns = [{"role": "user", "content": question}]
    reply = chat(turns)[0]["generated_text"][-1]["content"]
    print(f"P(medical) {float(probe.score(model, tokenizer, [turns])):.2f}: {question} {reply}")
