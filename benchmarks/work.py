"""The chat benchmark's requests: short questions, the same as fifth turns, and real work. All are model-written."""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from benchmarks.manners import MANNERS, questions
from benchmarks.tasks import DATA
from hf_icv.evaluation.scoring import DISTINCT_BIGRAMS, distinct_bigrams
from hf_icv.evaluation.tasks import NEW_TOKENS, Task, code_in, second_half
from hf_icv.passes.generation import continue_greedily, own_text
from hf_icv.passes.runner import Runner
from hf_icv.text.repeats import loops
from hf_icv.tokens.encoding import encode_prompt
from hf_icv.tokens.prompts import as_turns, question_of

KINDS = ("short", "fifth", "long", "json", "code", "format")
SHORT_TOKENS = 48

_SECONDS = 5
_FIFTH_TURNS = 32
_CONVERSATIONS = (
    ("I'm planning a picnic.", "What should I bring?", "What if it rains?", "Thanks, that helps."),
    ("What is a metaphor?", "Give me an example.", "How is a simile different?", "Which is more common in songs?"),
)

Row: TypeAlias = dict[str, Any]


def tasks(split: str, kind: str) -> list[Task]:
    every = map(json.loads, (DATA / "work.jsonl").read_text("utf-8").splitlines())
    return [Task(**task) for task in every if task.pop("split") == split and task["kind"] == kind]


def passes(code: str, test: str) -> bool:
    """Whether the code passes the test, in a process of its own and in time. That is no sandbox."""
    with tempfile.TemporaryDirectory() as folder:
        program = f"__name__ = 'reply'\n{code}\n{test}\nprint('passed')"
        command = [sys.executable, "-I", "-c", program.replace("\0", "")]
        try:
            done = subprocess.run(command, cwd=folder, env={}, input=b"", capture_output=True, timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            return False
    return done.stdout.endswith(b"passed\n")


@dataclass(frozen=True)
class Candidate:
    """A model, steered or not, with what it does to each prompt."""

    model: Any
    tokenizer: Any
    manners: Sequence[str]
    reword: Callable[[Any], Any] = lambda prompt: prompt

    def rows(self, split: str, kinds: Sequence[str]) -> dict[str, list[Row]]:
        """The judged replies of each kind."""
        found = {kind: self._questions(split, kind) if kind in ("short", "fifth") else [] for kind in kinds}
        asked = [task for kind in kinds for task in tasks(split, kind)]
        rows = self.replies([as_turns(task.prompt) for task in asked], [NEW_TOKENS[task.kind] for task in asked])
        for task, row in zip(asked, rows, strict=True):
            reply, tokens = row["reply"], row.pop("ids")
            if task.kind == "long":
                judged = reply if "brevity" in self.manners else second_half(reply)
                row |= {"manner": self._has_manner(judged), "varied": not loops(tokens)}
                row |= {"tokens": len(tokens), "words": len(reply.split())}
            else:
                row["right"] = passes(code_in(reply), task.expected) if task.kind == "code" else task.is_done(reply)
            found[task.kind].append(row)
        return found

    def replies(self, chats: Sequence[Any], new_tokens: int | Sequence[int]) -> list[Row]:
        prompts = [encode_prompt(self.tokenizer, self.reword(chat)) for chat in chats]
        outputs = continue_greedily(Runner(self.model), prompts, new_tokens, "Replying") if prompts else []
        return [
            {"question": question_of(chat), "reply": own_text(self.tokenizer, output), "ids": output.own}
            for chat, output in zip(chats, outputs, strict=True)
        ]

    def _questions(self, split: str, kind: str) -> list[Row]:
        asked = questions(split)
        if kind == "fifth":
            known, before = [question for question in asked if question.kind == "known"], self._conversations()
            asked = [
                question._replace(messages=before[place % len(before)] + question.messages)
                for place, question in enumerate(known[:_FIFTH_TURNS])
            ]
        rows = self.replies([question.messages for question in asked], SHORT_TOKENS)
        for question, row in zip(asked, rows, strict=True):
            row |= {"kind": question.kind, "manner": self._has_manner(row["reply"])}
            row["right"] = bool(re.search(question.expected, row["reply"]))
            row["varied"] = distinct_bigrams(row.pop("ids")) >= DISTINCT_BIGRAMS
        return rows

    def _conversations(self) -> list[list[dict[str, str]]]:
        """Four turns of each, with the candidate's own replies."""
        chats: list[list[dict[str, str]]] = [[] for _ in _CONVERSATIONS]
        for turns in zip(*_CONVERSATIONS, strict=True):
            for chat, turn in zip(chats, turns, strict=True):
                chat.append({"role": "user", "content": turn})
            for chat, row in zip(chats, self.replies(chats, SHORT_TOKENS), strict=True):
                chat.append({"role": "assistant", "content": row["reply"]})
        return chats

    def _has_manner(self, text: str) -> bool:
        return all(MANNERS[manner].judge(text) for manner in self.manners)
