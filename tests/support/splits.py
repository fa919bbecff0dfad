"""Which statements a truth probe holds out. No public name tells, and an oracle must fit on the same ones."""

from hf_icv.passes.runner import Runner
from hf_icv.probes.truth.labelled import prepare


def held_out(model, tokenizer, statements, labels, config):
    return prepare(Runner(model), tokenizer, statements, labels, config).rows.held_out
