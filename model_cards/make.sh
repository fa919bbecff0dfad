#!/usr/bin/env bash
# Makes the cards in this folder. Run it from the repository's root, with hf-icv on the path.
set -euo pipefail
small=HuggingFaceTB/SmolLM2-135M-Instruct
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# A chat adapter from eight pairs, measured on the other four.
reply() {
  head -n 8 "benchmarks/data/$1.jsonl" > "$work/fit.jsonl"
  tail -n 4 "benchmarks/data/$1.jsonl" > "$work/held_out.jsonl"
  hf-icv fit "$work/fit.jsonl" --model $small --out "$work/$1"
  hf-icv evaluate "$work/$1" --pairs "$work/held_out.jsonl" --instruction "$2" -s 0.5 -s 1 --update-card --samples
}
reply brevity "Answer in at most ten words."
reply exclamations "End every sentence with an exclamation mark."

hf-icv fit examples/data/cheerful.csv --model $small --out "$work/cheerful"
hf-icv evaluate "$work/cheerful" --judge distilbert/distilbert-base-uncased-finetuned-sst-2-english --label positive \
  --demonstrations examples/data/cheerful.csv --instruction "Continue the text in a cheerful tone." \
  -s -1 -s 0.5 -s 1 -s 2 --update-card --samples

hf-icv probe fit examples/data/statements.csv --model HuggingFaceTB/SmolLM2-360M-Instruct --out "$work/truth"

for name in brevity exclamations cheerful truth; do
  mkdir -p "model_cards/$name"
  cp "$work/$name"/* "model_cards/$name"
done
