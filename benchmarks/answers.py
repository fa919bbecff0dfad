"""An answer probe beside the scores that a reply's own probabilities give.

    python -m benchmarks.answers FILE

FILE is eval_data/triviaqa_test.jsonl of github.com/HSLiu-Initial/CtrlA: a sample of Joshi et al.'s TriviaQA. The model
answers each question once. Each fifth of them is then scored by a probe that is fitted on the rest, which also choose
its block. The replies and what was read of them go to --out, where a later run finds them.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.chat import add_model_options
from benchmarks.probes import heading
from benchmarks.tasks import load
from hf_icv import read_questions
from hf_icv.maths.metrics import auroc, mean_with_interval, wins
from hf_icv.passes.likelihood import predict
from hf_icv.passes.runner import Runner
from hf_icv.passes.teachers import ModelTeacher
from hf_icv.probes.answer.features import encode_answers, read_answers
from hf_icv.probes.answer.fit import fit_readout, graded_replies
from hf_icv.probes.readout import best_predicting
from hf_icv.tokens.prompts import as_turns, question_of

FOLDS, TOKENS = 5, 32
TUNED_ON = 600  # The probe's settings were chosen on the file's first questions.
AT_ONCE = 24  # replies. On a CPU, more make each token's attention slow.
RIVALS = ("mean log-probability", "least log-probability", "total log-probability", "mean entropy", "top entropy")


@torch.no_grad()
def answer(file: Path, name: str, dtype: str) -> dict[str, Any]:
    (model, tokenizer), (questions, answers) = load(name, dtype), read_questions(file)
    runner, asked = Runner(model, batch_size=AT_ONCE), list(map(as_turns, questions))
    chats, labels = graded_replies(ModelTeacher(runner, tokenizer), asked, answers, TOKENS)
    texts, rivals = encode_answers(tokenizer, chats, TOKENS, None), torch.empty(len(chats), len(RIVALS))
    for batch, found in runner.map(lambda batch: predict(runner, batch, texts, "all"), texts):
        for member, reply in zip(batch.members, found.split(), strict=True):
            own, certainty = reply.of_targets(), (reply.log_probs.exp() * reply.log_probs).sum(dim=1)
            rivals[member] = torch.stack([own.mean(), own.min(), own.sum(), certainty.mean(), certainty.min()])
    readings = torch.cat(list(read_answers(runner, texts, range(runner.layout.depth))))
    fresh = torch.tensor([chat[:-1] not in asked[:TUNED_ON] for chat in chats])
    return {"chats": chats, "labels": labels, "rivals": rivals, "readings": readings, "fresh": fresh}


def cross_validated(readings: Tensor, labels: Tensor) -> Tensor:
    """Log-odds, from `readings` [questions, blocks, features]."""
    scores = torch.empty_like(labels)
    for fold in range(FOLDS):
        tested = torch.arange(len(labels)) % FOLDS == fold
        fits = [fit_readout(x.double(), labels[~tested]) for x in readings[~tested].unbind(1)]
        layer = best_predicting({layer: unseen for layer, (_, unseen) in enumerate(fits)}, labels[~tested])
        scores[tested] = fits[layer][0].log_odds(fits[layer][0].project(readings[tested, layer]))
    return scores


def print_table(title: str, scores: Tensor, rivals: Tensor, labels: Tensor) -> None:
    print(f"\n{title}: {labels.mean():.3f} of the {len(labels)} answers are right.")
    heading("Score", "AUROC", "Right in the half trusted most", "The probe's lead in AUROC")
    for name, values in {"probe": scores, **dict(zip(RIVALS, rivals.T, strict=True))}.items():
        trusted = labels[values.argsort(descending=True)[: len(labels) // 2]].mean()
        lead = mean_with_interval(wins(scores, labels) - wins(values, labels), seed=0) if name in RIVALS else ()
        shown_lead = "{:.3f} ({:.3f} to {:.3f})".format(*lead) if lead else ""
        print(f"| {name} | {auroc(values, labels):.3f} | {trusted:.3f} | {shown_lead} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    add_model_options(parser)
    arguments = parser.parse_args()
    (out := arguments.out / "answers" / Path(arguments.model).name).mkdir(parents=True, exist_ok=True)
    if not (kept := out / f"{arguments.file.stem}.pt").exists():
        torch.save(answer(arguments.file, arguments.model, arguments.dtype), kept)
    found = torch.load(kept)
    labels, rivals, fresh = found["labels"], found["rivals"], found["fresh"]
    scores = cross_validated(found["readings"], labels)
    rows = zip(found["chats"], labels.tolist(), scores.sigmoid().tolist(), strict=True)
    shown = [(question_of(chat[:-1]), question_of(chat), bool(right), score) for chat, right, score in rows]
    (out / "replies.json").write_text(json.dumps(shown, indent=1))
    print_table("All the questions", scores, rivals, labels)
    print_table("Those that no setting was chosen on", scores[fresh], rivals[fresh], labels[fresh])


if __name__ == "__main__":
    main()
