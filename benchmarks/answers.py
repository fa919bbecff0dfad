"""An answer probe beside the scores that a reply's own probabilities give.

    python -m benchmarks.answers FILE

FILE is eval_data/triviaqa_test.jsonl of github.com/HSLiu-Initial/CtrlA: a sample of Joshi et al.'s TriviaQA. The probe
is fitted on the first 600 questions, and tested on the next 400. It and the replies go to --out.
"""

import argparse
import json
from pathlib import Path

import torch

from benchmarks.chat import add_model_options
from benchmarks.probes import heading
from benchmarks.tasks import load
from benchmarks.work import Candidate
from hf_icv import fit_answer_probe, read_questions
from hf_icv.maths.metrics import auroc, mean_with_interval, wins
from hf_icv.passes.likelihood import predict
from hf_icv.passes.runner import Runner
from hf_icv.probes.answer.features import encode_answers
from hf_icv.text.answers import is_right
from hf_icv.tokens.prompts import as_turns

FITTED, TESTED = 600, 400
AT_ONCE = 24  # replies. On a CPU, more make each token's attention slow.


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    add_model_options(parser)
    arguments = parser.parse_args()
    (model, tokenizer), (questions, answers) = load(arguments.model, arguments.dtype), read_questions(arguments.file)
    probe = fit_answer_probe(model, tokenizer, questions[:FITTED], answers[:FITTED], batch_size=AT_ONCE)
    probe.save_pretrained(out := arguments.out / "answers" / Path(arguments.model).name)
    print(probe, flush=True)

    asked, tokens = list(map(as_turns, questions[FITTED:][:TESTED])), probe.stored.reply_tokens
    parts = (asked[first : first + AT_ONCE] for first in range(0, len(asked), AT_ONCE))
    rows = [row for part in parts for row in Candidate(model, tokenizer, []).replies(part, tokens)]
    chats = [[*chat, {"role": "assistant", "content": row["reply"]}] for chat, row in zip(asked, rows, strict=True)]
    right = [is_right(row["question"], row["reply"], own) for row, own in zip(rows, answers[FITTED:], strict=False)]

    runner, texts, rivals = Runner(model), encode_answers(tokenizer, chats, tokens, None), torch.empty(len(chats), 5)
    for batch, found in runner.map(lambda batch: predict(runner, batch, texts, "all"), texts):
        for member, reply in zip(batch.members, found.split(), strict=True):
            own, certainty = reply.of_targets(), (reply.log_probs.exp() * reply.log_probs).sum(dim=1)
            rivals[member] = torch.stack([own.mean(), own.min(), own.sum(), certainty.mean(), certainty.min()])
    names = ("mean log-probability", "least log-probability", "total log-probability", "mean entropy", "top entropy")
    scores = {"probe": probe.score(model, tokenizer, chats)} | dict(zip(names, rivals.T, strict=True))
    kept = zip(rows, right, scores["probe"].tolist(), strict=True)
    shown = [{"question": row["question"], "reply": row["reply"], "right": is_so, "probe": p} for row, is_so, p in kept]
    (out / "replies.json").write_text(json.dumps(shown, indent=1))

    labels = torch.tensor(right).float()
    print(f"{labels.mean():.3f} of the {len(labels)} answers are right.")
    heading("Score", "AUROC", "Right in the half trusted most", "The probe's lead in AUROC")
    for name, values in scores.items():
        trusted = labels[values.argsort(descending=True)[: len(labels) // 2]].mean()
        lead = mean_with_interval(wins(scores["probe"], labels) - wins(values, labels), seed=0) if name in names else ()
        shown_lead = "{:.3f} ({:.3f} to {:.3f})".format(*lead) if lead else ""
        print(f"| {name} | {auroc(values, labels):.3f} | {trusted:.3f} | {shown_lead} |")


if __name__ == "__main__":
    main()
