"""Push an adapter and its evaluation to a private Hub repo, and load it back. Run `hf auth login` first."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from hf_icv import SteeredModelForCausalLM, evaluate, read_pairs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("repo", help="Such as your-name/cheerful.")
arguments = parser.parse_args()
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)

pairs = read_pairs(Path(__file__).parent / "data/cheerful.csv")
fitted, held_out = pairs[:8], pairs[8:]
steered = SteeredModelForCausalLM.from_demonstrations(model, tokenizer, fitted)
steered.attach_evaluation(evaluate(steered, tokenizer, pairs=held_out, demonstrations=fitted), samples=True)
commit = steered.push_to_hub(arguments.repo, private=True)
print(commit.commit_url)

generate = pipeline("text-generation", model=arguments.repo, revision=commit.oid)
print(generate("The hotel was", max_new_tokens=20)[0]["generated_text"])
