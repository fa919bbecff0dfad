"""In-context vectors: what the methods share that read one from activations, and `fit_icv`, which runs one alone."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from hf_icv.backbone.core import Model, refuse_steered, require_head
from hf_icv.backbone.identity import describe
from hf_icv.backbone.workers import Workers
from hf_icv.fit.calibration import CONTINUATION_TOKENS, calibrate, divergence_on, measure, sparing_ordinary_text
from hf_icv.fit.choices import answers_of, balanced, warn_of_leaning
from hf_icv.fit.examples import (
    LEAD_IN,
    Demonstrations,
    Examples,
    Instructions,
    Pairs,
    Unpaired,
    are_replies,
    check_demonstrations,
    encode_examples,
    encode_prompts,
    reads_first_position,
)
from hf_icv.fit.method import FitRequest, Fitted, Method, Recipe
from hf_icv.fit.prompts import NEUTRAL_PROMPTS
from hf_icv.interventions.base import Intervention
from hf_icv.interventions.projections import Cap
from hf_icv.interventions.vector import Origin, SteeringVector, vector_from
from hf_icv.passes.capture import Read
from hf_icv.passes.runner import Runner
from hf_icv.registry import METHODS
from hf_icv.runtime.plan import steerable_layers
from hf_icv.runtime.predictor import NoLogits, predicting
from hf_icv.runtime.settings import Settings
from hf_icv.tokens.chat import has_chat_template, text_tokenizer
from hf_icv.tokens.prompts import Prompt
from hf_icv.tokens.tokenizing import Tokenizer

# As shares of the depth. Late blocks would push a lone text towards the demonstrations' very words, but a
# reply's style can be a matter of spelling, which is settled there.
_TEXT_BLOCKS = (0.2, 0.7)
_REPLY_BLOCKS = (0.2, 1.0)


class VectorMethod(Method):
    """A method that finds a direction for each block, and leaves its length to calibration.

    A subclass defines `directions`, and then works in `from_demonstrations`, in `fit_icv` and in `hf-icv fit`.
    """

    predicts: ClassVar[bool] = False
    """Whether it needs the texts' probabilities. Each text then follows some words, and a reply ends its turn."""

    def __init__(self, request: FitRequest) -> None:
        super().__init__(request)
        if isinstance(request.given, Instructions):
            raise ValueError(f"method={request.method!r} needs demonstrations, and not an instruction.")
        if self.predicts:
            require_head(self.runner.model, f"method={request.method!r}")
        self.given: Demonstrations = request.given
        self.answers = answers_of(self.given) if self.runner.generates else None

    @abstractmethod
    def directions(self, examples: Examples, layers: list[int], read: Read) -> Tensor:
        """[layers, hidden], from the sources towards the targets."""

    def refine(self, settings: Settings, fitted: Intervention, prompts: Sequence[tuple[int, ...]]) -> Intervention:
        """A last step, once the scale is known."""
        return fitted

    def find_vector(self, layers: list[int], lead_in: str | None) -> tuple[SteeringVector, Examples]:
        """The vector, and the examples as they were tokenized for it. The arguments are those of `fit_icv`."""
        request, lead_in = self.request, (lead_in or LEAD_IN) if self.predicts else lead_in
        in_context = are_replies(self.given) or lead_in is not None or self.layout.looks_ahead
        read = request.read or ("mean" if in_context else "last")

        def encode() -> Examples:
            after = partial(encode_examples, request.tokenizer, self.given, self.layout, closed=self.predicts)
            examples = after(lead_in)
            return after(LEAD_IN) if reads_first_position([*examples.sources, *examples.targets], read) else examples

        examples = request.workers.same_in_all(encode, layers, read, request.method)
        telling = examples if self.answers is None else balanced(examples, self.answers)
        return SteeringVector(dict(zip(layers, self.directions(telling, layers, read).cpu(), strict=True))), examples

    def fit(self) -> Fitted:
        request, generates, replies = self.request, self.runner.generates, are_replies(self.given)
        chat = generates and replies and has_chat_template(request.tokenizer)
        if generates:
            layers = self.layers_between(*_REPLY_BLOCKS if replies else _TEXT_BLOCKS)
        else:
            layers = steerable_layers(request.settings, self.layout.resolve(None), self.layout)
        new_tokens = CONTINUATION_TOKENS if generates else 0
        prompts = encode_prompts(request.tokenizer, self._prompts(), self.layout, chat=chat, new_tokens=new_tokens)

        vector, examples = self.find_vector(layers, LEAD_IN if generates and request.read == "mean" else None)
        sources = [source.text for source in examples.sources]
        intervention = sparing_ordinary_text(self.runner, request.settings.rule_class.of(vector), sources)
        settings, kl = self._calibrate(replace(request.settings, layers=layers), intervention, prompts)
        if (refined := self.refine(settings, intervention, prompts)) is not intervention:
            intervention = refined
            with predicting(self.runner.for_many_passes()) as predictor:
                settings, kl = measure(predictor, prompts, settings, intervention, request.target_kl)
        if self.answers and not intervention.takes_away:
            with predicting(self.runner) as predictor:
                warn_of_leaning(predictor, predictor.edit(settings, intervention), examples, self.answers)
        recipe = Recipe(
            method=str(request.method), read=request.read, examples=len(examples.targets), chat=chat, seed=request.seed
        )
        return Fitted(settings, intervention, kl, recipe)

    def _prompts(self) -> Iterable[Prompt]:
        """What to calibrate on. A model that does not generate gives its verdicts on the demonstrations' own texts."""
        given = self.given
        if self.request.prompts is not None:
            return self.request.prompts
        if not self.runner.generates:
            return [text for texts in given for text in (texts if isinstance(texts, list) else texts[1:])]
        if isinstance(given, Unpaired) or not are_replies(given):
            return NEUTRAL_PROMPTS
        return [pair.prompt for pair in given if pair.prompt is not None]

    def _calibrate(
        self, settings: Settings, intervention: Intervention, prompts: Sequence[tuple[int, ...]]
    ) -> tuple[Settings, float | None]:
        generates, target_kl, examples = self.runner.generates, self.request.target_kl, None
        if generates and target_kl is None and not (self.answers or isinstance(self.given, Unpaired)):
            # The scale goes by the targets' likelihood, and a lone text has one only after a lead-in.
            examples = encode_examples(self.request.tokenizer, self.given, self.layout, LEAD_IN)
        with predicting(self.runner.for_many_passes()) as predictor:
            try:
                divergence = divergence_on(predictor, prompts, generates=generates)
            except NoLogits:
                if target_kl is not None or isinstance(intervention, Cap):
                    raise
                # Each block's difference already holds those before it, so the blocks share the shift.
                return replace(settings, scale=1.0 if intervention.takes_away else 1 / len(intervention.layers)), None
            settings, found = calibrate(divergence, settings, intervention, target_kl, examples)
        return settings, found.kl


def fit_icv(
    model: Model,
    tokenizer: Tokenizer,
    pairs: Pairs | None = None,
    *,
    sources: Iterable[str] | None = None,
    targets: Iterable[str] | None = None,
    method: str = "mean",
    read: Read | None = None,
    layers: Iterable[int] | None = None,
    batch_size: int | None = None,
    blocks: str | None = None,
    lead_in: str | None = None,
    seed: int = 0,
    distributed: bool = True,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> SteeringVector:
    """Fit a vector that steers from the sources towards the targets. Wrap the model with it, and then call `calibrate`.

    Args:
        pairs: `(source, target)`, `(prompt, source, target)`, or mappings with those keys. With a prompt and a chat
            model, the texts are read as the assistant's replies.
        method: `"mean"` takes the mean difference in hidden states, and `"pca"` takes the differences' top singular
            vector. `"preference"` trains the vector by gradient steps.
        read: Whether to represent a text by its `"last"` token, or by the `"mean"` over its tokens. The default is the
            mean after a prompt or a `lead_in`, or on an encoder. Otherwise it is the last token.
        layers: The blocks to fit. By default, all of them.
        lead_in: Words to put before each text that has no prompt, because the first position's hidden state is huge in
            many models. A few default words are used with `"preference"`, or if that position would be read.
        seed: Seeds the training, which includes the order of the pairs.
    """
    refuse_steered(model)
    runner = Runner(model, batch_size=batch_size, blocks=blocks)
    given = check_demonstrations(pairs, sources, targets)
    tokenizer = text_tokenizer(tokenizer, asked=chat_template_kwargs)
    if not issubclass(chosen := METHODS.find(method, "method"), VectorMethod):
        raise ValueError(f"method={method!r} fits a whole adapter, and not a bare vector. Use from_demonstrations.")
    request = FitRequest(runner, tokenizer, given, Settings(), Workers.of_job(distributed), method, read, seed=seed)
    vector, _ = chosen(request).find_vector(runner.layout.resolve(layers), lead_in)
    return vector_from(vector.directions, Origin(bases=(describe(model, runner.layout, blocks),), uncalibrated=True))
