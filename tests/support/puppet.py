"""Hold a server's work still, or give its model the words, so that no test depends on how fast it is."""

import asyncio
import time
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from hf_icv import Probe
from hf_icv.fit.training import Imitation
from hf_icv.serve.engine import Engine
from hf_icv.serve.job import Sampling
from tests.support.tiny import make_tokenizer

HELD_AFTER_TOKENS = 3
_PAUSE, _END = 0.02, 2


@dataclass
class Puppet:
    """The test and the server's process speak through files in a folder."""

    folder: str

    def holding(self, work):
        """`"replies"` stop after a few tokens, `"probes"` before they read, and `"fits"` before they train."""
        return self._with(work, "")

    def saying(self, reply):
        return self._with("reply", reply)

    def install(self):
        """In the server's process."""
        stream, assess, train, choose = Engine.stream, Probe.assess, Imitation.train, Sampling.choose

        async def held_stream(*arguments):
            async with aclosing(stream(*arguments)) as pieces:
                async for piece in pieces:
                    while piece.tokens > HELD_AFTER_TOKENS and self._file("replies").exists():
                        await asyncio.sleep(_PAUSE)
                    yield piece

        def held_assess(*arguments):
            while self._file("probes").exists():
                time.sleep(_PAUSE)
            return assess(*arguments)

        def held_and_brief_train(imitation, runner, *arguments):
            while self._file("fits").exists():
                runner.model(torch.tensor([[_END]]))  # as a long fit would, which a cancel can end
                time.sleep(_PAUSE)
            return train(replace(imitation, steps=2), runner, *arguments)

        def told_choose(sampling, scores, ids, written):
            if not self._file("reply").exists():
                return choose(sampling, scores, ids, written)
            tokens = make_tokenizer()(self._file("reply").read_text(), add_special_tokens=False).input_ids
            return [*tokens[len(written) :], _END][0]

        Engine.stream, Probe.assess = held_stream, held_assess
        Imitation.train, Sampling.choose = held_and_brief_train, told_choose

    def _file(self, name):
        return Path(self.folder, f"puppet.{name}")

    @contextmanager
    def _with(self, name, text):
        self._file(name).write_text(text)
        try:
            yield
        finally:
            self._file(name).unlink()
