"""Add and subtract vectors: a mood, a setting, and their sum and difference."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from hf_icv import SteeredModelForCausalLM, SteeringConfig, SteeringVector, read_pairs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
arguments = parser.parse_args()
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)

SEASIDE = [
    ("We walked along the street.", "We walked along the beach."),
    ("The road was calm that day.", "The sea was calm that day."),
    ("He took the bus to the station.", "He took the boat to the island."),
    ("Pigeons sat on the roof.", "Seagulls sat on the pier."),
    ("I could hear the traffic.", "I could hear the waves."),
    ("She works in an office.", "She works on a ship."),
    ("The kids played in the yard.", "The kids played in the sand."),
    ("They live near the factory.", "They live near the ocean."),
]


def at_strength_one(pairs: list[tuple[str, str]]) -> SteeringVector:
    """The vector times its calibrated scale, so that vectors for different styles are about equally strong."""
    steered = SteeredModelForCausalLM.from_demonstrations(model, tokenizer, pairs)
    return steered.steering_vector["default"] * steered.steering_config["default"].scale


cheerful, seaside = at_strength_one(read_pairs(Path(__file__).parent / "data/cheerful.csv")), at_strength_one(SEASIDE)
mixtures = {
    "cheerful": cheerful,
    "seaside": seaside,
    "seaside + cheerful": 0.8 * (seaside + cheerful),
    "seaside - cheerful": 0.8 * (seaside - cheerful),
}
for name, vector in mixtures.items():
    steered = SteeredModelForCausalLM(model, SteeringConfig(rule="add"), vector)
    generate = pipeline(
        "text-generation",
        model=steered,
        tokenizer=tokenizer,
        max_new_tokens=30,
        do_sample=False,
        no_repeat_ngram_size=3,
    )
    print(f"{name}: {generate('When I opened the door,')[0]['generated_text']!r}")
