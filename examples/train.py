"""Train an adapter further with `Trainer`, which changes the vector and nothing else."""

import argparse
import copy
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

from hf_icv import SteeredModelForCausalLM, read_pairs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
name = parser.parse_args().model

base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(name)
pairs = read_pairs(Path(__file__).parent / "data/cheerful.csv")
SteeredModelForCausalLM.from_demonstrations(base, tokenizer, pairs, method="mean").save_pretrained("outputs/start")
weights_before = copy.deepcopy(base.state_dict())

model = SteeredModelForCausalLM.from_pretrained(base, "outputs/start", is_trainable=True)
model.print_trainable_parameters()
texts = [tokenizer(target) for _, target in pairs]
trainer = Trainer(
    model,
    # A vector needs a far higher learning rate than a model's weights do.
    TrainingArguments("outputs/checkpoints", max_steps=10, learning_rate=0.1, save_steps=5, report_to="none"),
    DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=texts[4:],
    eval_dataset=texts[:4],
)
loss_before = trainer.evaluate()["eval_loss"]
trainer.train()
trainer.save_model("outputs/trained")

print(f"Loss on held-out targets: {loss_before:.2f} before, {trainer.evaluate()['eval_loss']:.2f} after")
print(
    "Base weights unchanged:",
    all(torch.equal(now.cpu(), weights_before[key]) for key, now in base.state_dict().items()),
)
for folder in ("outputs/start", "outputs/trained"):
    steered = SteeredModelForCausalLM.from_pretrained(base, folder)
    output = steered.generate(**tokenizer("The hotel was", return_tensors="pt").to(base.device), max_new_tokens=16)
    print(f"{folder}: {tokenizer.decode(output[0], skip_special_tokens=True)!r}")
