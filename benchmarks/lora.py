"""An exported LoRA, loaded by PEFT alone, beside its adapter's vector on the chat benchmark's test questions.

    python -m benchmarks.lora [MANNER]

MANNER names a chat adapter in model_cards/. The KLs are from the steered model, along its own replies.
"""

import argparse
import copy
import tempfile
from pathlib import Path
from statistics import fmean

import torch
from peft import PeftModel

from benchmarks.chat import is_good
from benchmarks.manners import questions
from benchmarks.tasks import MEDIUM, load
from benchmarks.work import Candidate
from hf_icv import SteeredModelForCausalLM, export_adapter
from hf_icv.tokens.encoding import as_chat, encode_replies


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manner", nargs="?", default="pirate")
    manner, (base, tokenizer) = parser.parse_args().manner, load(MEDIUM)
    twin = copy.deepcopy(base, {id(weight): weight for weight in base.parameters()})
    steered = SteeredModelForCausalLM.from_pretrained(base, Path(__file__).parents[1] / "model_cards" / manner)
    steered.steering_config["default"].rule = "add"
    with tempfile.TemporaryDirectory() as scratch:
        print(export_adapter(steered, Path(scratch, "lora"), format="lora"), flush=True)
        lora = PeftModel.from_pretrained(twin, Path(scratch, "lora"))

    asked = questions("test")
    prompts = [question.messages for question in asked]
    ours, theirs = (Candidate(model, tokenizer, [manner]).rows("test", ["short"])["short"] for model in (steered, lora))
    same = sum(first["reply"] == second["reply"] for first, second in zip(ours, theirs, strict=True))
    good = [fmean(map(is_good, rows)) for rows in (ours, theirs)]
    print(f"Good replies: vector {good[0]:.2f}, LoRA {good[1]:.2f}. {same} of {len(asked)} are the same.")
    for first, second in [pair for pair in zip(ours, theirs, strict=True) if pair[0]["reply"] != pair[1]["reply"]][:4]:
        print(f"  {first['reply']!r}\n  {second['reply']!r}\n", flush=True)

    kls = []
    for prompt, row in list(zip(prompts, ours, strict=True))[::3]:
        text = encode_replies(tokenizer, [(as_chat(tokenizer, prompt), row["reply"])])[0].closed
        ids, kept = torch.tensor([text.ids[:-1]]), len(text.own)
        p, *others = (model(ids, logits_to_keep=kept).logits[0].log_softmax(dim=-1) for model in (steered, lora, base))
        kls.append(torch.stack([(p.exp() * (p - q)).sum(dim=-1) for q in others], dim=1))
    left, whole = torch.cat(kls).mean(dim=0).tolist()
    print(f"KL a token: LoRA {left:.4f}, base {whole:.3f}, a share of {left / whole:.3f}")


if __name__ == "__main__":
    main()
