"""`hf-icv generate`"""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from typer import Argument, BadParameter, Option

from hf_icv import cli
from hf_icv.cli import options as o
from hf_icv.cli.output import note, show_json, show_table
from hf_icv.tokens.prompts import Prompt, as_turns

Write: TypeAlias = Callable[[int, int], list[list[dict[str, Any]]]]
"""Gives the outputs of each of the prompts from one place up to another."""

_AT_ONCE = 16


def generate(
    adapter: o.Adapter,
    prompt: Annotated[str | None, Argument(help="The text to continue, or the message to answer.")] = None,
    *,
    prompts: Annotated[
        str | None, Option(metavar="FILE", help="Many prompts or chats instead. It needs --out.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="A .jsonl file for their outputs. A run that stopped goes on in it.")
    ] = None,
    strength: Annotated[
        list[float] | None, Option("--strength", "-s", help="Repeat it to compare several. 1 by default.")
    ] = None,
    chat: Annotated[
        bool | None, Option("--chat/--no-chat", help="Use the chat template. By default, if the model has one.")
    ] = None,
    system: o.System = None,
    decay: o.Decay = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The longest continuation.")] = 64,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token each time.")] = 0.7,
    reader: o.Reader,
    base: o.StoredBase,
    chat_template_kwargs: o.TemplateKwargs = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
) -> None:
    """Show the base model's text beside the steered model's, from the same seed, or answer a file of prompts.

    For a file, it writes only the strengths that you give, so add -s 0 for the base model.

    Example: hf-icv generate cheerful "The hotel was" --no-chat -s 1 -s -1
    """
    if system and chat is False:
        raise BadParameter("--system is for a chat, so it cannot go with --no-chat.")
    if (prompt is None) == (prompts is None) or (prompts is None) != (out is None):
        raise BadParameter("Give one prompt, or else a file of them with --prompts FILE --out FILE.jsonl.")
    if out is not None and out.suffix.lower() != ".jsonl":
        raise BadParameter("The outputs are written as JSON Lines, so end the name in .jsonl.", param_hint="--out")
    chosen_decay, variables = o.parse_decay(decay), o.parse_template_kwargs(chat_template_kwargs)
    given: list[Any] = [prompt] if prompts is None else reader.texts(prompts, "prompt")
    strengths = list(dict.fromkeys([0.0] * (out is None) + (strength or [1.0])))
    if out is not None:
        cli.lib.check_writable(out.parent)

    steered, tokenizer = cli.lib.load_adapter(adapter, **base._asdict())
    tokenizer, config = cli.lib.text_tokenizer(tokenizer, asked=variables), steered.steering_config["default"]
    if decay is not None:
        config.decay = chosen_decay
    if (chat or system) and not cli.lib.has_chat_template(tokenizer):
        flag = "--chat" if chat else "--system"
        raise ValueError(f"{flag} needs a chat template, and this model has none. Leave it out.")
    asked: list[Prompt] = [
        [{"role": "system", "content": system}, *as_turns(each)] if system else each for each in given
    ]
    layout = cli.lib.find_layout(steered, config.blocks)
    encoded = cli.lib.encode_prompts(
        tokenizer, asked, layout, chat=chat is not False, new_tokens=max_new_tokens, thinks=True
    )
    options = {"max_new_tokens": max_new_tokens, **cli.lib.decoding(temperature)}

    def write(first: int, end: int) -> list[list[dict[str, Any]]]:
        columns = [
            cli.lib.continue_prompts(steered, encoded[first:end], steering_strength=value, seed=seed + first, **options)
            for value in strengths
        ]
        rows = (zip(strengths, texts, strict=True) for texts in zip(*columns, strict=True))
        return [[{"strength": value, "text": cli.lib.own_text(tokenizer, text)} for value, text in row] for row in rows]

    if out is not None:
        settings = (steered.steering.snapshot.pick(None).digest(), strengths, chat, system, variables, seed, options)
        _fill(out, given, hashlib.sha256(repr(settings).encode()).hexdigest()[:12], write)
    elif as_json:
        show_json({"prompt": prompt, "outputs": write(0, 1)[0]})
    else:
        headings = [f"strength {value:g}" if value else "unsteered" for value in strengths]
        show_table(headings, [[each["text"].strip() for each in write(0, 1)[0]]])


def _fill(out: Path, prompts: Sequence[Any], settings: str, write: Write) -> None:
    """A batch that was cut short is written again whole, so that the result is that of a run that never stopped."""
    done = _resume(out, prompts, settings)
    with (
        out.open("a", encoding="utf-8") as file,
        cli.lib.progress(total=len(prompts), initial=done, desc="Generating", unit="prompt") as bar,
    ):
        for first in range(done - done % _AT_ONCE, len(prompts), _AT_ONCE) if done < len(prompts) else ():
            rows = list(zip(prompts[first:], write(first, first + _AT_ONCE), strict=False))[max(done - first, 0) :]
            file.writelines(
                f"{json.dumps({'prompt': own, 'outputs': texts, 'settings': settings})}\n" for own, texts in rows
            )
            file.flush()
            bar.update(len(rows))
    note(f"Wrote the outputs for {len(prompts) - done} prompts to {out}{f', which had {done}' if done else ''}.")


def _resume(out: Path, prompts: Sequence[Any], settings: str) -> int:
    """How many prompts the file has. Half a line at its end is cut off."""
    *lines, rest = out.read_bytes().split(b"\n") if out.exists() else [b""]

    def begins(at: int) -> bytes:
        return json.dumps({"prompt": prompts[at]}).encode()[:-1] + b", " if at < len(prompts) else b"\n"

    ends = f'"settings": "{settings}"}}'.encode()
    odd = [at for at, line in enumerate(lines) if not (line.startswith(begins(at)) and line.rstrip().endswith(ends))]
    if odd or not (following := begins(len(lines))).startswith(rest[: len(following)]):
        raise ValueError(
            f"{out}, line {min([*odd, len(lines)]) + 1}, is not from a run with these prompts, this adapter and these "
            "settings. Name a new file."
        )
    if rest:
        os.truncate(out, out.stat().st_size - len(rest))
    return len(lines)
