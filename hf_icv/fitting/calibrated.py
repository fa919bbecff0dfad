"""The recipe for all but practice: choose what the caller left open, fit, and calibrate the dose."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from hf_icv.fitting.baseline import without_baseline
from hf_icv.fitting.demonstrations import Demonstrations, Unpaired, are_replies
from hf_icv.fitting.dose import CONTINUATION_TOKENS, calibrate, check_target_kl
from hf_icv.fitting.examples import LEAD_IN, encode_examples, encode_prompts
from hf_icv.fitting.fit import Learner, fit
from hf_icv.fitting.fitted import Fitted, Recipe
from hf_icv.fitting.methods import Method, prepare_fit
from hf_icv.fitting.neutral import NEUTRAL_PROMPTS
from hf_icv.models.capture import Read
from hf_icv.models.chat import has_chat_template
from hf_icv.models.core import Tokenizer
from hf_icv.models.layout import Layout
from hf_icv.models.prompts import Prompt
from hf_icv.models.runner import Runner
from hf_icv.models.workers import Workers
from hf_icv.steering.plan import steerable_layers
from hf_icv.steering.predictor import predicting
from hf_icv.steering.settings import Settings

# As shares of the depth. Late blocks would push a lone text towards the demonstrations' very words, but a
# reply's manner can be a matter of spelling, which is settled there.
_TEXT_BLOCKS = (0.2, 0.7)
_REPLY_BLOCKS = (0.2, 1.0)


def fit_and_calibrate(
    runner: Runner,
    tokenizer: Tokenizer,
    given: Demonstrations,
    settings: Settings,
    *,
    prompts: Iterable[Prompt] | None,
    method: Method,
    read: Read,
    target_kl: float | None,
    seed: int,
    workers: Workers,
) -> Fitted:
    """Everything is checked before any time goes into fitting. `settings` come back with layers and a scale."""
    layout, replies = runner.layout, are_replies(given)
    chat = replies and has_chat_template(tokenizer)
    check_target_kl(target_kl)
    layers = usual_layers(settings, layout, _REPLY_BLOCKS if replies else _TEXT_BLOCKS)
    settings = replace(settings, layers=layers)
    steerable_layers(settings, layers, layout)
    prompts = _usual_prompts(given) if prompts is None else prompts
    encoded = encode_prompts(tokenizer, prompts, layout, chat=chat, new_tokens=CONTINUATION_TOKENS)
    learner = Learner(runner, layers, workers)
    lead_in = LEAD_IN if read == "mean" or method == "preference" else None
    examples, objective = prepare_fit(tokenizer, given, learner, method, read, lead_in, seed)

    found = fit(examples, objective, learner)
    vector = found.vector
    if settings.rule == "remove":
        vector = without_baseline(runner, vector, [source.text for source in examples.sources])

    guide = None
    if target_kl is None and not isinstance(given, Unpaired):
        # The dose goes by the targets' likelihood, and a lone text has one only after a lead-in.
        bare = lead_in is None and any(pair.prompt is None for pair in given)
        guide = encode_examples(tokenizer, given, layout, LEAD_IN) if bare else examples
    with predicting(runner.for_many_passes()) as predictor:
        settings, curve = calibrate(predictor, settings, vector, encoded, target_kl, guide)
    recipe = Recipe(method=method, read=read, examples=found.examples, chat=chat, seed=seed)
    return Fitted(settings, vector, curve.kl, recipe)


def usual_layers(settings: Settings, layout: Layout, shares: tuple[float, float]) -> list[int]:
    """The blocks that were asked for, or else those between two shares of the depth.

    Block 0 is left out where there is another, since llama.cpp cannot steer it.
    """
    first, last = (int(share * layout.depth) for share in shares)
    first = max(first, int(layout.depth > 1))
    return layout.resolve(settings.layers or [n for n in range(first, max(last, first + 1)) if n not in layout.idle])


def _usual_prompts(given: Demonstrations) -> Sequence[Prompt]:
    if isinstance(given, Unpaired) or not are_replies(given):
        return NEUTRAL_PROMPTS
    return [pair.prompt for pair in given if pair.prompt is not None]
