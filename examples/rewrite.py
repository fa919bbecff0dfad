"""Ask a model to paraphrase a sentence, and steer it so that the result is polite. Other pairs give other styles."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from hf_icv import SteeredModelForCausalLM, read_pairs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--pairs", default=Path(__file__).parent / "data/polite.csv")
arguments = parser.parse_args()
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)


def request(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Paraphrase this sentence: {text}"}]


# With the request as the prompt, the vector learns to keep the content and change only the style.
pairs = [(request(before), before, after) for before, after in read_pairs(arguments.pairs)]
# The adapter is only for this one request, so the slower "practice" method is not needed.
steered = SteeredModelForCausalLM.from_demonstrations(model, tokenizer, pairs, method="preference")

generate = pipeline("text-generation", model=steered, tokenizer=tokenizer, max_new_tokens=32, do_sample=False)
for text in ("Turn off that damn music, you idiot.", "This stupid train is late again.", "Your essay is utter crap."):
    print(f"\n{text}")
    for label, strength in (("unsteered", 0), ("steered", 1)):
        (output,) = generate(request(text), steering_strength=strength, return_full_text=False)
        print(f"  {label}: {output['generated_text']!r}")
