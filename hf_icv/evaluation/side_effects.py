"""What an adapter or a prompt does to real work: long replies, JSON, code, the user's own format, and facts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import TypeAlias

from hf_icv.backbone.layout import Layout
from hf_icv.evaluation.scoring import share
from hf_icv.evaluation.tasks import NEW_TOKENS, second_half, shipped_tasks
from hf_icv.passes.generation import own_text
from hf_icv.store.report import Estimate, Sample, SideEffects
from hf_icv.text.passages import passages
from hf_icv.text.repeats import loops
from hf_icv.text.rewrites import LEAST_STYLE, style_scores
from hf_icv.tokens.encoding import Encoded, up_to_answer
from hf_icv.tokens.prompts import Prompt, as_turns
from hf_icv.tokens.tokenizing import Tokenizer

Generate: TypeAlias = Callable[[Sequence[tuple[int, ...]], int], list[Encoded]]
"""From prompts and a number of new tokens."""
HasStyle: TypeAlias = Callable[[Sequence[str]], list[bool]]


@dataclass(frozen=True)
class Workload:
    """The shipped tasks, as one model takes them."""

    tokenizer: Tokenizer
    layout: Layout
    has_style: HasStyle | None

    def measure(self, generate: Generate, reword: Callable[[Prompt], Prompt] = as_turns) -> SideEffects | None:
        """`None` if the model's context cannot hold every task."""
        tasks = shipped_tasks()
        prompts = {task.prompt: up_to_answer(self.tokenizer, reword(task.prompt)) for task in tasks}
        if any(len(prompts[task.prompt]) + NEW_TOKENS[task.kind] > (self.layout.context or math.inf) for task in tasks):
            return None
        shares: dict[str, Estimate] = {}
        samples = []
        for kind, tokens in NEW_TOKENS.items():
            asked = [task for task in tasks if task.kind == kind]
            outputs = generate([prompts[task.prompt] for task in asked], tokens)
            texts = [own_text(self.tokenizer, output) for output in outputs]
            if kind == "long":
                length = float(median(len(output.own) for output in outputs))
                checks = {"varied": [not loops(output.own) for output in outputs]}
                if self.has_style is not None:
                    checks["late_style"] = self.has_style(list(map(second_half, texts)))
            else:
                checks = {f"{kind}_right": [task.is_done(text) for task, text in zip(asked, texts, strict=True)]}
            shares |= {check: share(passed) for check, passed in checks.items()}
            samples += [
                Sample(prompt=task.prompt, text=text, faults=tuple(name for name in checks if not checks[name][place]))
                for place, (task, text) in enumerate(zip(asked, texts, strict=True))
            ]
        return SideEffects(length=length, samples=tuple(samples), **shares)


def like(examples: Sequence[tuple[str, str]]) -> HasStyle:
    """Judges by letters and punctuation whether a text's prose has the style of (source, target) examples."""

    def has_style(text: str) -> bool:
        prose = [(passage.text, passage.text) for passage in passages(text) if passage.is_prose]
        return bool(prose) and bool(style_scores(examples, prose).mean() >= LEAST_STYLE)

    return lambda texts: list(map(has_style, texts))
