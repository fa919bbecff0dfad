"""The prompting baselines: the same prompt after an instruction, or after a few targets."""

from collections.abc import Sequence

from hf_icv.fitting.demonstrations import Demonstration
from hf_icv.models.encoding import Prompt, as_turns

SHOTS = 5


def question_of(prompt: Prompt) -> str:
    """The text of the prompt's last turn."""
    return str(as_turns(prompt)[-1]["content"])


def instructed(prompt: Prompt, instruction: str, chat: bool) -> Prompt:
    if isinstance(prompt, str) and not chat:
        return f"{instruction}\n\n{prompt}"
    # In the user's turn, since some templates have no system role.
    *earlier, last = as_turns(prompt)
    return [*earlier, {**last, "content": f"{last['content']}\n\n{instruction}"}]


def few_shot(prompt: Prompt, demonstrations: Sequence[Demonstration], chat: bool) -> Prompt:
    """The prompt after a few targets, as earlier turns in a chat or as earlier lines."""
    shots = demonstrations[:SHOTS]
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
