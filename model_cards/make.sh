#!/usr/bin/env bash
# Makes the cards in this folder, or those that you name. Run it from the repository's root, with its .venv active.
set -euo pipefail
small=HuggingFaceTB/SmolLM2-135M-Instruct
medium=HuggingFaceTB/SmolLM2-360M-Instruct
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# A chat adapter, measured on some of the chat benchmark's test questions.
python -c '
import json
from benchmarks.manners import questions
for question in [question for question in questions("test") if question.kind == "known"][::4]:
    print(json.dumps({"prompt": question.messages[-1]["content"], "expected": question.expected}))
' > "$work/questions.jsonl"
chat() {
  hf-icv fit "$@" --model $medium --dtype bfloat16 --out "$out"
  hf-icv evaluate "$out" --dtype bfloat16 --prompts "$work/questions.jsonl" --expected expected -s 1 \
    --max-new-tokens 48 --update-card --samples
  hf-icv explain "$out" --update-card
}

brevity() { chat benchmarks/data/brevity.jsonl --description "Answers in a few words."; }
exclamations() { chat benchmarks/data/exclamations.jsonl --description "Ends its sentences with exclamation marks."; }
pirate() { chat examples/data/pirate.jsonl --description "Talks like a pirate."; }
optimism() {
  chat --instruction "Be cheerful and optimistic." --opposite "Be gloomy and pessimistic." \
    --description "Optimistic at strength 1, and gloomy at -1."
}

outgoing() {
  head -n 61 examples/data/outgoing.csv > "$work/fitted.csv"
  sed 2,61d examples/data/outgoing.csv > "$work/held-out.csv"
  hf-icv fit "$work/fitted.csv" --model $medium --dtype bfloat16 --out "$out" \
    --description "Answers yes-or-no questions as an outgoing person would at strength 1, and as a shy one would at -1."
  hf-icv evaluate "$out" --choices "$work/held-out.csv" --instruction "Be outgoing." --opposite "Be shy." \
    -s -1 -s -0.5 -s 0 -s 0.5 -s 1 --update-card
  hf-icv explain "$out" --update-card
}

cheerful() {
  hf-icv fit examples/data/cheerful.csv --model $small --out "$out"
  hf-icv evaluate "$out" --judge distilbert/distilbert-base-uncased-finetuned-sst-2-english --label positive \
    --demonstrations examples/data/cheerful.csv --instruction "Continue the text in a cheerful tone." \
    -s -1 -s 0.5 -s 1 -s 2 --update-card --samples
  hf-icv explain "$out" --update-card
}

truth() { hf-icv probe fit examples/data/statements.csv --model $medium --out "$out"; }
unlabelled() { hf-icv probe fit examples/data/unlabelled.txt --model $medium --dtype bfloat16 --batch-size 24 --out "$out"; }
medical() { hf-icv probe fit examples/data/medical.csv --concept medical --model $medium --out "$out"; }

# Only when it is named. TRIVIAQA is the file that benchmarks/answers.py describes.
answers() {
  head -n 600 "$TRIVIAQA" > "$work/quiz.jsonl"
  hf-icv probe fit "$work/quiz.jsonl" --own-answers --model $medium --dtype bfloat16 --batch-size 24 --out "$out"
}

for name in ${*:-brevity exclamations pirate optimism outgoing cheerful truth unlabelled medical}; do
  out=$work/$name
  "$name"
  mkdir -p "model_cards/$name"
  cp "$out"/* "model_cards/$name"
done
