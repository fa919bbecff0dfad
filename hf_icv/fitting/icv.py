"""`fit_icv`: from demonstrations to a steering vector."""

from collections.abc import Iterable, Mapping
from typing import Any

from hf_icv.fitting.demonstrations import Pairs, check_demonstrations
from hf_icv.fitting.fit import Learner, fit
from hf_icv.fitting.methods import Method, prepare_fit
from hf_icv.models.capture import Read
from hf_icv.models.chat import text_tokenizer
from hf_icv.models.core import Model, Tokenizer, refuse_steered
from hf_icv.models.identity import describe
from hf_icv.models.runner import Runner
from hf_icv.models.workers import ALONE, Workers
from hf_icv.steering.vector import Origin, SteeringVector, vector_from


def fit_icv(
    model: Model,
    tokenizer: Tokenizer,
    pairs: Pairs | None = None,
    *,
    sources: Iterable[str] | None = None,
    targets: Iterable[str] | None = None,
    method: Method = "mean",
    read: Read | None = None,
    layers: Iterable[int] | None = None,
    batch_size: int | None = None,
    blocks: str | None = None,
    lead_in: str | None = None,
    seed: int = 0,
    distributed: bool = True,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> SteeringVector:
    """Fit a vector that steers from the sources towards the targets. Wrap it, and then call `calibrate`.

    Args:
        pairs: `(source, target)`, `(prompt, source, target)`, or mappings with those keys. With a prompt and
            a chat model, the texts are read as the assistant's replies.
        sources, targets: Unpaired examples, instead of `pairs`. The counts may differ.
        method: `"mean"` for the mean difference, `"pca"` for the differences' top singular vector, or
            `"preference"` for the mean refined by gradient steps on the vector alone.
        read: Read each text at its `"last"` token, or as the `"mean"` over its own tokens. By default,
            the last token if the text stands alone, and the mean if a prompt or a lead-in comes before it, or
            if the model is an encoder.
        layers: The blocks to fit. All by default.
        batch_size: The most texts in one forward pass. By default a token budget decides.
        blocks: The dotted path of the model's list of blocks, where it is not found by itself.
        lead_in: Words to put before each text that has no prompt. They keep the text off the first position,
            whose activations are huge in many models. A few are put there anyway if it would be read.
        seed: For the order in which `"preference"` takes the pairs.
        distributed: Under `accelerate launch` or `torchrun`, share the examples out among the processes, which
            must then all make this call.
        chat_template_kwargs: Variables for the chat template, such as `{"enable_thinking": False}`.
    """
    refuse_steered(model)
    runner = Runner(model, batch_size=batch_size, blocks=blocks)
    learner = Learner(runner, runner.layout.resolve(layers), Workers.of_job() if distributed else ALONE)
    given = check_demonstrations(pairs, sources, targets)
    tokenizer = text_tokenizer(tokenizer, asked=chat_template_kwargs)
    examples, objective = prepare_fit(tokenizer, given, learner, method, read, lead_in, seed)
    origin = Origin(bases=(describe(model, runner.layout, blocks),), uncalibrated=True)
    return vector_from(fit(examples, objective, learner).vector.directions, origin)
