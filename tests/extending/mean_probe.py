"""A kind of probe."""

from typing import Literal

import torch

from hf_icv.passes.capture import capture
from hf_icv.passes.runner import Runner
from hf_icv.probes.base import BaseProbe, StoredProbe
from hf_icv.probes.readout import Readout, platt
from hf_icv.probes.validation import hold_out, validate
from hf_icv.tokens.encoding import encode_replies


class StoredMean(StoredProbe):
    kind: Literal["mean"] = "mean"


class MeanProbe(BaseProbe[StoredMean]):
    """Reads a text as the mean over its tokens, along the gap between two classes."""

    record, noun = StoredMean, "mean probe"

    @classmethod
    def fit(cls, model, tokenizer, texts, labels, layer):
        runner, labels = Runner(model), torch.tensor(labels).double()
        x, held = _read(runner, tokenizer, texts, layer), hold_out(texts, labels, 0.2, seed=0).held_out
        gap = x[~held & (labels == 1)].mean(dim=0) - x[~held & (labels == 0)].mean(dim=0)
        readout = Readout(gap / gap.norm(), gap, 0.0, float(gap.norm()), *platt(x[~held] @ gap, labels[~held]))
        validation = validate({layer: readout.log_odds(readout.project(x[held]))}, labels[held], int((~held).sum()))
        stored = StoredMean.of_model(runner, None, validation_share=0.2, seed=0, layer=layer, validation=validation)
        return cls(stored, {layer: readout})

    def score(self, model, tokenizer, texts, *, layer=None, batch_size=None):
        readout = self._readouts[layer := self.fitted_layer(layer)]
        x = _read(self.runner(model, batch_size), tokenizer, texts, layer)
        return readout.log_odds(readout.project(x)).sigmoid().float()


def _read(runner, tokenizer, texts, layer):
    encoded = [[reply.text] for reply in encode_replies(tokenizer, [(None, text) for text in texts])]
    return torch.cat(list(capture(runner, encoded, [layer], "mean")))[:, 0, 0].cpu()
