"""See what a model is given, through a hook on its embeddings."""

import torch


def inputs_of(model, *, training=False):
    """A list that gets the ids [rows, tokens] of each later pass, or with `training` of those that keep a gradient."""
    seen = []

    def note(module, args):
        if torch.is_grad_enabled() or not training:
            seen.append(args[0])

    model.get_input_embeddings().register_forward_pre_hook(note)
    return seen


def texts_in(passes, tokenizer):
    """The different rows of the passes. With `batch_size=1`, each is one text with no padding."""
    return {tokenizer.decode(row) for ids in passes for row in ids}
