"""`hf-icv chat`"""

from __future__ import annotations

import asyncio
import sys
from contextlib import aclosing, closing, suppress
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from hf_icv.cli import options as o

if TYPE_CHECKING:
    from hf_icv.serve.catalog import Catalog
    from hf_icv.serve.engine import Engine
    from hf_icv.serve.job import Job

_HELP = "/strength 0.5 or /strength NAME=1 OTHER=0.5 sets the strengths, /clear forgets the chat, and /quit ends it."


def chat(
    ids: Annotated[list[str], Argument(metavar="[NAME=]ID...", help="Adapters of one base: folders or Hub ids.")],
    *,
    system: o.System = None,
    strength: Annotated[float, Option("--strength", "-s", help="Each adapter's strength at the start.")] = 1.0,
    decay: o.Decay = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The longest reply.")] = 256,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token each time.")] = 0.7,
    model: o.OtherModel = None,
    allow_other_model: o.AllowOtherModel = False,
    device: o.Device = "auto",
    dtype: o.Dtype = "auto",
    chat_template_kwargs: o.TemplateKwargs = None,
    seed: o.Seed = 0,
) -> None:
    """Talk to a steered model, and change the strengths between turns.

    Example: hf-icv chat model_cards/pirate --system "You run a bakery."
    """
    chosen_decay, variables = o.parse_decay(decay), o.parse_template_kwargs(chat_template_kwargs)

    from hf_icv.cli.output import note
    from hf_icv.serve.catalog import Catalog
    from hf_icv.serve.engine import Engine
    from hf_icv.serve.job import Sampling
    from hf_icv.tokens.chat import refuse_unknown_variables

    catalog = Catalog.load(ids, model, device, dtype, allow_other_model=allow_other_model)
    if catalog.probes or not catalog.chats:
        raise ValueError("hf-icv chat takes adapters of a model with a chat template. Try hf-icv generate or serve.")
    refuse_unknown_variables(catalog.tokenizer, variables)
    for config in catalog.steered.steering_config.values():
        config.decay = config.decay if decay is None else chosen_decay
        config.chat_template_kwargs = {**(config.chat_template_kwargs or {}), **(variables or {})}
    strengths = _changed(catalog, {}, [str(strength)])
    opening = [{"role": "system", "content": system}] if system else []
    history, engine = list(opening), Engine(catalog, max_requests=1, batching=False)
    note(_HELP)
    with closing(engine):
        while (line := _ask()) not in (None, "/quit"):
            try:
                match str(line).split():
                    case []:
                        pass
                    case ["/clear"]:
                        history = list(opening)
                    case ["/strength", *words]:
                        strengths = _changed(catalog, strengths, words)
                        note(", ".join(f"{name}={value:g}" for name, value in strengths.items()))
                    case [word, *_] if word.startswith("/") and word[1:].isalpha():
                        note(_HELP)
                    case _:
                        turns = [*history, {"role": "user", "content": str(line)}]
                        sampling = Sampling(temperature, top_k=50, seed=seed + len(history))
                        reply = _say(engine, catalog.job(turns, strengths, sampling, max_new_tokens=max_new_tokens))
                        history = [*turns, {"role": "assistant", "content": reply}]
            except ValueError as error:
                note(f"{error} {_HELP}", "Error: ", "bold red")


def _ask() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except (EOFError, KeyboardInterrupt):
        return None


def _changed(catalog: Catalog, strengths: dict[str, float], words: list[str]) -> dict[str, float]:
    """A bare number is for every adapter."""
    changed = dict(strengths)
    for word in words:
        name, _, value = word.rpartition("=")
        try:
            changed |= dict.fromkeys([name] if name else catalog.adapters, float(value))
        except ValueError:
            raise ValueError(f"{word!r} is neither a number nor NAME=NUMBER.") from None
    return catalog.strengths(catalog.adapters[0], changed)


def _say(engine: Engine, job: Job) -> str:
    """Print the reply as it comes. Ctrl-C ends it, and keeps what there is."""
    said = []

    from hf_icv.text.highlight import plain

    async def stream() -> None:
        async with aclosing(engine.stream(job)) as pieces:
            async for piece in pieces:
                said.append(piece.text)
                print(plain(piece.text).plain, end="", flush=True)

    with suppress(KeyboardInterrupt):
        asyncio.run(stream())
    print()
    return "".join(said)
