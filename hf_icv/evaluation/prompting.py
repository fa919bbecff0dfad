"""The few-shot baseline."""

from collections.abc import Sequence

from hf_icv.fitting.demonstrations import Demonstration
from hf_icv.models.prompts import Prompt, as_turns, question_of

SHOTS = 5


def few_shot(prompt: Prompt, demonstrations: Sequence[Demonstration], chat: bool, count: int = SHOTS) -> Prompt:
    """The prompt after a few targets, as earlier turns in a chat or as earlier lines."""
    shots = demonstrations[:count]
    if isinstance(prompt, str) and not chat:
        lines = (shot.target if shot.prompt is None else f"{question_of(shot.prompt)} {shot.target}" for shot in shots)
        return "\n".join([*lines, prompt])
    examples = []
    for shot in shots:
        question = "Write a sentence." if shot.prompt is None else question_of(shot.prompt)
        examples += [{"role": "user", "content": question}, {"role": "assistant", "content": shot.target}]
    turns = as_turns(prompt)
    system = int(turns[0]["role"] == "system")
    return [*turns[:system], *examples, *turns[system:]]
