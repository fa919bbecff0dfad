"""`Fittable`: the part of a steered model that fits and calibrates adapters."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from hf_icv.adapter.adapters import Adapter
from hf_icv.adapter.config import SteeringConfig
from hf_icv.backbone.core import Model
from hf_icv.backbone.workers import Workers
from hf_icv.fit.calibration import AnyDivergence, Calibration, calibrate, sparing_ordinary_text
from hf_icv.fit.examples import Demonstrations, Examples, Instructions, Pairs, check_demonstrations
from hf_icv.fit.method import FitRequest, fit_adapter
from hf_icv.fit.methods.practice.lessons import PracticeFile
from hf_icv.model.wrapper import SteeredBase
from hf_icv.passes.capture import Read
from hf_icv.passes.runner import Runner
from hf_icv.passes.teachers import TeacherLike
from hf_icv.runtime.decay import LambdaDecay
from hf_icv.runtime.settings import Tokens
from hf_icv.tokens.chat import text_tokenizer
from hf_icv.tokens.prompts import Prompt
from hf_icv.tokens.tokenizing import Tokenizer


class Fittable(SteeredBase):
    """Hands the work to `hf_icv.fit`, and makes an adapter of the result."""

    @classmethod
    def from_demonstrations(
        cls,
        model: Model,
        tokenizer: Tokenizer,
        pairs: Pairs | None = None,
        *,
        prompts: Iterable[Prompt] | None = None,
        sources: Iterable[str] | None = None,
        targets: Iterable[str] | None = None,
        method: str | None = None,
        read: Read = "mean",
        rule: str | None = None,
        layers: Iterable[int] | None = None,
        tokens: Tokens = "all",
        decay: LambdaDecay | None = None,
        target_kl: float | None = None,
        batch_size: int | None = None,
        blocks: str | None = None,
        seed: int = 0,
        distributed: bool = True,
        teacher: TeacherLike | None = None,
        practice_file: PracticeFile | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        description: str | None = None,
    ) -> Self:
        """Fit an adapter on before-and-after examples, and return the steered model.

        Strength 1 is then ready to use: `"practice"` and `"choices"` learn the edit's size, and others calibrate it.
        The defaults may improve between releases, but a saved adapter keeps its own values.

        Args:
            pairs: `(source, target)`, `(prompt, source, target)`, or mappings with those keys.
            prompts: The prompts to practise on, instead of the built-in short questions. Other methods calibrate on
                them.
            method: `"practice"`, `"choices"`, `"preference"`, `"mean"` or `"pca"`. The default is `"choices"` for
                questions with two choices, `"practice"` for a chat model's other replies, and `"preference"` for other
                pairs. It is `"mean"` for unpaired `sources` and `targets`, for the rules `"remove"` and `"cap"`, and
                for a model that does not generate.
            read, seed: As in `fit_icv`.
            rule, tokens, decay, blocks: As in `SteeringConfig`, but the default rule here is `"add"`, or `"low-rank"`
                for practice.
            layers: The blocks to steer. The default depends on the method and the examples.
            target_kl: How much strength 1 changes the model, as in `calibrate`.
            teacher: Writes the practice replies instead of the model itself. It is a `(model, tokenizer)`, or a
                function from a list of chats to their replies.
            practice_file: A JSON Lines file that keeps the practice replies as they are written. What it holds is
                used, and what is missing is written, so you can resume a fit, or edit the replies and fit again.
        """
        config = SteeringConfig(
            rule="add" if rule is None else rule, layers=layers, tokens=tokens, decay=decay, blocks=blocks
        )
        config.chat_template_kwargs, config.description = chat_template_kwargs, description
        given = check_demonstrations(pairs, sources, targets)
        options: dict[str, Any] = {
            "method": method,
            "read": read,
            "prompts": prompts,
            "teacher": teacher,
            "target_kl": target_kl,
            "practice_file": practice_file,
            "seed": seed,
            "rule_is_open": rule is None,
        }
        return cls._fit(model, tokenizer, given, config, batch_size, distributed, **options)

    @classmethod
    def _fit(
        cls,
        model: Model,
        tokenizer: Tokenizer,
        given: Demonstrations | Instructions,
        config: SteeringConfig,
        batch_size: int | None,
        distributed: bool,
        **options: Any,
    ) -> Self:
        """`options` are further fields of the `FitRequest`."""
        cls._check_wrappable(model)  # before the fit, so that no time is lost
        request = FitRequest(
            Runner(model, batch_size=batch_size, blocks=config.blocks),
            text_tokenizer(tokenizer, asked=config.chat_template_kwargs),
            given,
            config.settings,
            Workers.of_job(distributed),
            chat_template_kwargs=config.chat_template_kwargs,
            **options,
        )
        config.settings, intervention, config.kl, config.recipe = fit_adapter(request)
        return cls(model, config, intervention)

    def _calibrate(
        self, adapter: Adapter, divergence: AnyDivergence, target_kl: float | None, examples: Examples | None = None
    ) -> Calibration:
        config = adapter.config
        if config.lacks_scale():  # it comes straight from `fit_icv`
            adapter.take(sparing_ordinary_text(divergence.predictor.runner, adapter.intervention, divergence.texts))
        config.settings, found = calibrate(divergence, config.settings, adapter.intervention, target_kl, examples)
        config.belong_to(adapter.intervention)
        config.kl = found.kl
        return found
