"""`SteeredGenerator`: what every steered model that writes text does."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor

from hf_icv.adapter.calls import Strength, edits_of_call, plan_of, refuse_misspelt
from hf_icv.adapter.config import SteeringConfig
from hf_icv.adapter.gating import prompts_of_generate
from hf_icv.adapter.generation import by_name, refuse_unsteerable, take_decay, watch_for_overflow
from hf_icv.adapter.wrapper import SteeredBase
from hf_icv.fitting import dose
from hf_icv.fitting.baseline import without_baseline
from hf_icv.fitting.calibrated import fit_and_calibrate
from hf_icv.fitting.demonstrations import Demonstration, Pairs, check_demonstrations, check_pairs
from hf_icv.fitting.dose import DoseCurve
from hf_icv.fitting.examples import LEAD_IN, encode_examples, encode_prompts
from hf_icv.fitting.fitted import Fitted
from hf_icv.fitting.methods import RecipeMethod, choose_method
from hf_icv.fitting.practice import Practice
from hf_icv.fitting.teachers import TeacherLike, make_teacher
from hf_icv.models.capture import Read
from hf_icv.models.chat import has_chat_template, text_tokenizer
from hf_icv.models.core import Model, Tokenizer, generate, input_device, unwrap
from hf_icv.models.prompts import Prompt
from hf_icv.models.runner import Runner
from hf_icv.models.workers import ALONE, Workers
from hf_icv.probes.gate import Gate
from hf_icv.steering.decay import LambdaDecay
from hf_icv.steering.frame import Frame
from hf_icv.steering.hooks import Framer
from hf_icv.steering.positions import frame_of_generation
from hf_icv.steering.predictor import Predictor
from hf_icv.steering.rules import RULES, RuleName
from hf_icv.steering.settings import Tokens


class SteeredGenerator(SteeredBase):
    """A steered model that writes text, and so can learn a manner from examples of it."""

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
        method: RecipeMethod | None = None,
        read: Read = "mean",
        rule: RuleName = "add",
        layers: Iterable[int] | None = None,
        tokens: Tokens = "all",
        decay: LambdaDecay | None = None,
        target_kl: float | None = None,
        batch_size: int | None = None,
        blocks: str | None = None,
        seed: int = 0,
        distributed: bool = True,
        teacher: TeacherLike | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        description: str | None = None,
    ) -> Self:
        """Fit a vector, find its dose and wrap the model, by the recipe that measured best.

        Each keyword overrides one choice of the recipe, and means what it does in `fit_icv`, `SteeringConfig`
        or `calibrate`. The defaults may improve between releases; a saved adapter keeps its own values.

        Args:
            pairs: `(source, target)`, `(prompt, source, target)`, or mappings with those keys.
            prompts: To practise on, in place of the shipped pool. For other methods, to calibrate on, in place
                of the pairs' prompts or a neutral set.
            method: By default `"practice"` for a chat model's replies, `"preference"` for other pairs, and
                `"mean"` for unpaired `sources` and `targets` and for the rules `"remove"` and `"cap"`.
            teacher: Writes the practice replies in place of the model itself. A `(model, tokenizer)`, or a
                function from a list of chats to their replies.
        """
        config = SteeringConfig(rule=rule, layers=layers, tokens=tokens, decay=decay, blocks=blocks)
        config.chat_template_kwargs, config.description = chat_template_kwargs, description
        runner, tokenizer = cls._ready_to_fit(model, tokenizer, config, batch_size)
        given = check_demonstrations(pairs, sources, targets)
        chats, takes_away = has_chat_template(tokenizer), RULES[rule].takes_away
        chosen = choose_method(method, given, read, chats=chats, taught=teacher is not None, takes_away=takes_away)
        workers = Workers.of_job() if distributed else ALONE
        if chosen == "practice":
            writer = None if teacher is None else make_teacher(teacher, batch_size, chat_template_kwargs)
            practice = Practice(runner, tokenizer, config.settings, writer, prompts, target_kl, seed, workers)
            return cls._from_fitted(model, config, practice.from_pairs(cast(list[Demonstration], given)))
        fitted = fit_and_calibrate(
            runner,
            tokenizer,
            given,
            config.settings,
            prompts=prompts,
            method=chosen,
            read=read,
            target_kl=target_kl,
            seed=seed,
            workers=workers,
        )
        return cls._from_fitted(model, config, fitted)

    @classmethod
    def from_instruction(
        cls,
        model: Model,
        tokenizer: Tokenizer,
        instruction: str,
        *,
        prompts: Iterable[Prompt] | None = None,
        teacher: TeacherLike | None = None,
        rule: RuleName = "add",
        layers: Iterable[int] | None = None,
        tokens: Tokens = "all",
        decay: LambdaDecay | None = None,
        target_kl: float | None = None,
        batch_size: int | None = None,
        blocks: str | None = None,
        seed: int = 0,
        distributed: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        description: str | None = None,
    ) -> Self:
        """An adapter under which a chat model, with no instruction in its prompt, answers as it does with one.

        It warns if the teacher does not seem to follow the instruction. The instruction is not saved, unless you
        give it as the `description` too. The keywords are those of `from_demonstrations`.
        """
        config = SteeringConfig(rule=rule, layers=layers, tokens=tokens, decay=decay, blocks=blocks)
        config.chat_template_kwargs, config.description = chat_template_kwargs, description
        runner, tokenizer = cls._ready_to_fit(model, tokenizer, config, batch_size)
        workers = Workers.of_job() if distributed else ALONE
        writer = None if teacher is None else make_teacher(teacher, batch_size, chat_template_kwargs)
        practice = Practice(runner, tokenizer, config.settings, writer, prompts, target_kl, seed, workers)
        return cls._from_fitted(model, config, practice.from_instruction(instruction))

    @classmethod
    def _ready_to_fit(
        cls, model: Model, tokenizer: Tokenizer, config: SteeringConfig, batch_size: int | None
    ) -> tuple[Runner, Tokenizer]:
        cls._check_wrappable(model)  # before the fit, so that no time is lost
        runner = Runner(model, batch_size=batch_size, blocks=config.blocks)
        return runner, text_tokenizer(tokenizer, asked=config.chat_template_kwargs)

    @classmethod
    def _from_fitted(cls, model: Model, config: SteeringConfig, fitted: Fitted) -> Self:
        config.settings, vector, config.kl, config.recipe = fitted
        return cls(model, config, vector)

    def generate(
        self,
        *args: Any,
        steering_strength: Strength = 1.0,
        adapter_names: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> Any:
        """The base model's `generate`, steered. The options hold for this call alone.

        Args:
            steering_strength: Multiplies each active adapter's strength. One number, or one per prompt. A mapping
                gives that for each adapter that it names, and those alone are active in this call.
            adapter_names: One adapter per prompt instead of the active ones, with `"__base__"` for none.
            logits_processor: A `LambdaDecay` in it replaces each config's decay.
        """
        model, task, kwargs = self.base_model, self.steering.layout.task, by_name(args, kwargs)
        refuse_misspelt(kwargs, "generate")
        decay = take_decay(kwargs)
        prompts, width = task.prompt_shape(kwargs)

        def opens(gate: Gate) -> Tensor:
            return self._opens(gate, prompts_of_generate(unwrap(model), kwargs))

        device = input_device(model)
        edits = edits_of_call(self.steering, prompts, device, steering_strength, adapter_names, opens, decay)
        plan = plan_of({name: edit.folded() for name, edit in edits.items()})
        framer: Frame | Framer | None = None
        if plan is not None:
            refuse_unsteerable(kwargs, model, task, plan.positional)
            framer = partial(frame_of_generation, task, prompts, width, plan.positional)
            if plan.constant:  # so λ is worked out once
                framer = Frame.of_one_request(torch.zeros(1, 1, dtype=torch.long, device=device))
        with self.steering_hooks.following(plan, framer):
            if plan is not None and kwargs.get("logits_processor"):
                kwargs["logits_processor"] = self.steering_hooks.unsteered(kwargs["logits_processor"])
            if plan is not None:
                watch_for_overflow(kwargs, model, prompts)
            return generate(model, **kwargs)

    def calibrate(
        self,
        tokenizer: Tokenizer,
        prompts: Iterable[Prompt],
        *,
        target_kl: float | None = None,
        pairs: Pairs | None = None,
        adapter_name: str | None = None,
        chat: bool = True,
        batch_size: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> DoseCurve:
        """Set the adapter's `scale` by how far it moves the model at strength 1, and return what was measured.

        Under `"remove"` and `"cap"` the scale is 1 unless `target_kl` is given, and `"cap"` gets its ceilings.
        Under `"remove"`, a vector from `fit_icv` is first turned so that removing it leaves ordinary text alone.

        Args:
            prompts: The base model continues up to 32 of them, with a fixed seed.
            target_kl: The mean KL(base ‖ steered) over those continuations, in nats a token. By default,
                the dose is one that keeps text fluent, which is 0.3 to 1.3 nats for most vectors.
            pairs: Unless `target_kl` is given, the dose rises from there if that makes their targets much likelier.
            chat: Whether a chat model takes string prompts as users' messages, and not as text to continue.
            chat_template_kwargs: On top of the adapter's own.
        """
        adapter = self.steering.roster.pick(adapter_name)
        dose.check_target_kl(target_kl)
        runner = Runner(self.base_model, batch_size=batch_size, blocks=adapter.config.blocks, repeated=True)
        adapter.config.check_variables(tokenizer)
        tokenizer = text_tokenizer(tokenizer, adapter.config.chat_template_kwargs, asked=chat_template_kwargs)
        layout, new_tokens = runner.layout, dose.CONTINUATION_TOKENS
        encoded = encode_prompts(tokenizer, prompts, layout, chat=chat, new_tokens=new_tokens)
        examples = None
        if pairs is not None and target_kl is None:
            examples = encode_examples(tokenizer, check_pairs(pairs), layout, LEAD_IN)
        if adapter.config.rule == "remove" and adapter.config.lacks_scale():
            texts = dose.sample_continuations(runner, dose.spaced(encoded, dose.MAX_PROMPTS))
            adapter.take(without_baseline(runner, adapter.vector, texts))
        predictor = Predictor(runner, self.steering_hooks)
        config, vector = adapter.config, adapter.vector
        config.settings, curve = dose.calibrate(predictor, config.settings, vector, encoded, target_kl, examples)
        config.belong_to(vector)
        config.kl = curve.kl
        return curve
