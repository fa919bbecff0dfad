#!/usr/bin/env bash
# Makes the cards in this folder. Run it from the repository's root, with its .venv active.
set -euo pipefail
small=HuggingFaceTB/SmolLM2-135M-Instruct
medium=HuggingFaceTB/SmolLM2-360M-Instruct
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# A chat adapter from twelve pairs, measured on some of the chat benchmark's test questions.
python -c '
import json
from benchmarks.manners import questions
for question in [question for question in questions("test") if question.kind == "known"][::4]:
    print(json.dumps({"prompt": question.messages[-1]["content"], "expected": question.expected}))
' > "$work/questions.jsonl"
reply() {
  hf-icv fit "$2" --model $medium --description "$3" --out "$work/$1"
  hf-icv evaluate "$work/$1" --prompts "$work/questions.jsonl" --expected expected -s 1 \
    --max-new-tokens 48 --update-card --samples
}
reply brevity benchmarks/data/brevity.jsonl "Answers in a few words."
reply exclamations benchmarks/data/exclamations.jsonl "Ends its sentences with exclamation marks."
reply pirate examples/data/pirate.jsonl "Talks like a pirate."

hf-icv fit examples/data/cheerful.csv --model $small --out "$work/cheerful"
hf-icv evaluate "$work/cheerful" --judge distilbert/distilbert-base-uncased-finetuned-sst-2-english --label positive \
  --demonstrations examples/data/cheerful.csv --instruction "Continue the text in a cheerful tone." \
  -s -1 -s 0.5 -s 1 -s 2 --update-card --samples

hf-icv probe fit examples/data/statements.csv --model $medium --out "$work/truth"
hf-icv probe fit examples/data/medical.csv --concept medical --model $medium --out "$work/medical"

for name in brevity exclamations pirate cheerful truth medical; do
  mkdir -p "model_cards/$name"
  cp "$work/$name"/* "model_cards/$name"
done
