"""The loop of `hf-icv chat`: read a line, and obey it or stream a reply."""

import asyncio
import sys
from contextlib import aclosing, closing, suppress
from typing import Any

from hf_icv.cli.output import note
from hf_icv.serve.catalog import Catalog
from hf_icv.serve.engine import Engine
from hf_icv.serve.job import Job, Sampling
from hf_icv.text.highlight import plain
from hf_icv.tokens.chat import refuse_unknown_variables

_HELP = "/strength 0.5 or /strength NAME=1 OTHER=0.5 sets the strengths, /clear forgets the chat, and /quit ends it."


def load(ids: list[str], model: str | None, device: str, dtype: str, *, allow_other_model: bool) -> Catalog:
    catalog = Catalog.load(ids, model, device, dtype, allow_other_model=allow_other_model)
    if catalog.probes or not catalog.chats:
        raise ValueError("hf-icv chat takes adapters of a model with a chat template. Try hf-icv generate or serve.")
    return catalog


def set_template_variables(catalog: Catalog, variables: dict[str, Any] | None) -> None:
    """They go on top of those that each adapter was saved with."""
    refuse_unknown_variables(catalog.tokenizer, variables)
    for config in catalog.steered.steering_config.values():
        config.chat_template_kwargs = {**(config.chat_template_kwargs or {}), **(variables or {})}


def run(
    catalog: Catalog, system: str | None, strength: float, *, max_new_tokens: int, temperature: float, seed: int
) -> None:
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

    async def stream() -> None:
        async with aclosing(engine.stream(job)) as pieces:
            async for piece in pieces:
                said.append(piece.text)
                print(plain(piece.text).plain, end="", flush=True)

    with suppress(KeyboardInterrupt):
        asyncio.run(stream())
    print()
    return "".join(said)
