"""A random model that knows facts, by a hook. A text is true if it has a T, and false if it has an F."""

import random

import torch

from tests.support.tiny import VOCABULARY, WIDTH, make_model

KNOWING = 2  # the first block that holds truth
FORMS = (("{} is {}.", "{} is not {}."), ("123 {}: {}!", "never 123 {}: {}!"))


def knowing(layer=KNOWING, *, says_yes=1):
    """The two letters have one embedding, so that no earlier block tells them apart. It says Yes to a truth, or No."""
    model, true, false, seen = make_model(num_hidden_layers=4), VOCABULARY["T"], VOCABULARY["F"], {}
    table, direction = model.get_input_embeddings(), torch.randn(WIDTH, generator=torch.Generator().manual_seed(1))
    table.weight.data[false] = table.weight.data[true]
    head = model.lm_head.weight.data
    head -= torch.outer(head @ direction, direction) / direction.square().sum()
    head[VOCABULARY["Y"]], head[VOCABULARY["N"]] = says_yes * direction, -says_yes * direction

    def see(_, inputs, output):
        seen["truth"] = ((inputs[0] == true) * 1.0 - (inputs[0] == false) * 1.0).cumsum(dim=1)[..., None]

    table.register_forward_hook(see)
    model.model.layers[layer].register_forward_hook(lambda _, inputs, x: x + 3 * seen["truth"] * direction.to(x))
    return model


def facts(count, seed=0):
    """Statements of two subjects, their negations, and their labels."""
    generator, rows = random.Random(seed), []
    for index in range(count):
        name, label = "".join(generator.choices("abcdefghijklm", k=6)), generator.randrange(2)
        affirmed, negated = FORMS[index % 2]
        rows.append((affirmed.format(name, "FT"[label]), negated.format(name, "TF"[label]), label))
    return tuple(map(list, zip(*rows, strict=True)))
