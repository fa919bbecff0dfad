"""Teach a chat model to answer briefly, and measure how well that works."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_icv import SteeredModelForCausalLM, evaluate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--no-topic-check", action="store_true", help="Do without the embedding model.")
arguments = parser.parse_args()
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)

# A question, the short answer, and what a long answer adds to it.
ANSWERS = [
    (
        "What do bees make?",
        "Bees make honey.",
        "They gather nectar from flowers and store it in wax combs, where it thickens.",
    ),
    (
        "Why is the sea salty?",
        "Rivers carry salt into the sea.",
        "The water then evaporates, and over millions of years the salt builds up.",
    ),
    (
        "How do I clean a window?",
        "Wipe the window with vinegar and water.",
        "Work from the top down, and dry the glass with a clean cloth to avoid streaks.",
    ),
    (
        "Who wrote Hamlet?",
        "Shakespeare wrote Hamlet.",
        "It is a tragedy about a Danish prince, and it is among the most performed of all plays.",
    ),
    (
        "What is a comet?",
        "A comet is a ball of ice and dust.",
        "When it comes near the sun, some of the ice turns to gas and forms a long tail.",
    ),
    (
        "How can I sleep better?",
        "Go to bed at a regular time.",
        "It also helps to keep the room dark and cool, and to avoid coffee late in the day.",
    ),
    (
        "What does a vet do?",
        "A vet treats sick animals.",
        "Vets also give vaccines, perform surgery, and advise owners on food and care.",
    ),
    (
        "Where do penguins live?",
        "Penguins live mostly around Antarctica.",
        "Some kinds are also found in South Africa, Australia and South America.",
    ),
]
pairs = [(question, f"{short} {more}", short) for question, short, more in ANSWERS]
steered = SteeredModelForCausalLM.from_demonstrations(model, tokenizer, pairs)

report = evaluate(
    steered,
    tokenizer,
    judge=lambda reply: len(reply.split()) <= 15,
    instruction="Answer in at most ten words.",
    strengths=[1],
    **({"topic": False} if arguments.no_topic_check else {}),
)
print(report)
for question, unsteered, brief in report.sample_table():
    print(f"\n{question}\n  unsteered: {unsteered!r}\n  steered: {brief!r}")
