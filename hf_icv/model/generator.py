"""`SteeredGenerator`: what every steered model that writes text does."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from hf_icv.adapter.config import SteeringConfig
from hf_icv.backbone.core import Model, generate, input_device, unwrap
from hf_icv.backbone.hooks import paused_around
from hf_icv.fit.calibration import CONTINUATION_TOKENS, Calibration, check_target_kl, divergence_on
from hf_icv.fit.examples import LEAD_IN, Pairs, check_instructions, check_pairs, encode_examples, encode_prompts
from hf_icv.fit.method import Recipe
from hf_icv.fit.methods.practice.lessons import PracticeFile
from hf_icv.fit.prompts import neutral_prompts
from hf_icv.interventions.vector import SteeringVector, origin_of
from hf_icv.model.calls import Strength, edits_of_call, plan_of, refuse_misspelt
from hf_icv.model.explaining import explain
from hf_icv.model.fitting import Fittable
from hf_icv.model.gating import prompts_of_generate
from hf_icv.model.generation import (
    by_name,
    refuse_unsteerable,
    samples_of_each_prompt,
    starts_with_whole_prompts,
    take_decay,
    watch_for_overflow,
)
from hf_icv.model.latches import LiveLatch, for_each_sample, gate_of_generation
from hf_icv.passes.runner import Runner
from hf_icv.passes.teachers import TeacherLike
from hf_icv.probes.concept.detector import Gate
from hf_icv.runtime.decay import LambdaDecay
from hf_icv.runtime.frame import Frame, frame_of_generation
from hf_icv.runtime.hooks import Framer
from hf_icv.runtime.plan import Latch
from hf_icv.runtime.predictor import Predictor
from hf_icv.runtime.settings import Tokens
from hf_icv.store.explanation import Explanation
from hf_icv.tokens.chat import has_chat_template, text_tokenizer
from hf_icv.tokens.prompts import Prompt
from hf_icv.tokens.tokenizing import Tokenizer


class SteeredGenerator(Fittable):
    """A steered model that writes text, and so can learn from an instruction too."""

    @classmethod
    def from_instruction(
        cls,
        model: Model,
        tokenizer: Tokenizer,
        instruction: str | Iterable[str],
        *,
        opposite: str | Iterable[str] | None = None,
        prompts: Iterable[Prompt] | None = None,
        teacher: TeacherLike | None = None,
        practice_file: PracticeFile | None = None,
        rule: str | None = None,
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
        """Fit an adapter that makes a chat model answer as if the instruction were in its prompt.

        You get a warning if the teacher does not seem to follow the instruction. The instruction is not saved, unless
        you also give it as the `description`. The other keywords are those of `from_demonstrations`.

        Args:
            instruction: What strength 1 follows: a text, or a list of wordings.
            opposite: What strength −1 follows, in the same form.
        """
        config = SteeringConfig(
            rule="add" if rule is None else rule, layers=layers, tokens=tokens, decay=decay, blocks=blocks
        )
        config.chat_template_kwargs, config.description = chat_template_kwargs, description
        given = check_instructions(instruction, opposite)
        options = {"prompts": prompts, "teacher": teacher, "practice_file": practice_file, "target_kl": target_kl}
        return cls._fit(
            model, tokenizer, given, config, batch_size, distributed, seed=seed, rule_is_open=rule is None, **options
        )

    @classmethod
    def from_vector(
        cls,
        model: Model,
        tokenizer: Tokenizer,
        vector: SteeringVector,
        *,
        prompts: Iterable[Prompt] | None = None,
        rule: str | None = None,
        layers: Iterable[int] | None = None,
        tokens: Tokens = "all",
        decay: LambdaDecay | None = None,
        target_kl: float | None = None,
        batch_size: int | None = None,
        blocks: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        description: str | None = None,
        allow_other_model: bool = False,
    ) -> Self:
        """Wrap the model with a vector, such as one from `read_vector`, and calibrate it so that strength 1 is usable.

        The `prompts` to calibrate on are built-in ones by default. The other keywords are those of
        `from_demonstrations`.
        """
        config = SteeringConfig(
            rule="add" if rule is None else rule, layers=layers, tokens=tokens, decay=decay, blocks=blocks
        )
        config.chat_template_kwargs, config.description = chat_template_kwargs, description
        config.allow_other_model = allow_other_model
        if not isinstance(vector, SteeringVector):
            raise TypeError(f"vector must be a SteeringVector, as read_vector returns, not a {type(vector).__name__}.")
        steered, chat = cls(model, config, vector), has_chat_template(tokenizer)
        try:
            prompts = neutral_prompts(chat) if prompts is None else prompts
            steered.calibrate(tokenizer, prompts, target_kl=target_kl, batch_size=batch_size)
        except BaseException:
            steered.unload()
            raise
        steered.steering_config["default"].recipe = Recipe(
            method="imported", read=None, examples=0, chat=chat, seed=0, files=origin_of(vector).files
        )
        return steered

    def generate(
        self,
        *args: Any,
        steering_strength: Strength = 1.0,
        adapter_names: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Run the base model's `generate` with steering. The steering options apply only to this call.

        Args:
            steering_strength: Multiplies each active adapter's strength. Give one number, or one for each prompt. You
                can also give a mapping from adapter names to such values, and then only those adapters act.
            adapter_names: One adapter for each prompt, instead of the active ones. `"__base__"` means no steering.
            **kwargs: As in transformers. A decay in `logits_processor` replaces each adapter's own decay.
        """
        model, task, kwargs = self.base_model, self.steering.layout.task, by_name(args, kwargs)
        refuse_misspelt(kwargs, "generate")
        decay = take_decay(kwargs)
        prompts, width = task.prompt_shape(kwargs)

        def opens(gate: Gate, comes_first: bool) -> Tensor | Latch:
            found = prompts_of_generate(unwrap(model), kwargs)
            in_first_pass = comes_first and found.only_text and starts_with_whole_prompts(kwargs, model)
            return gate_of_generation(gate, found, self._read_spans, in_first_pass=in_first_pass)

        device = input_device(model)
        edits = edits_of_call(self.steering, prompts, device, steering_strength, adapter_names, opens, decay)
        if any(isinstance(edit.latch, LiveLatch) for edit in edits.values()):  # each sample opens it for itself
            samples = samples_of_each_prompt(kwargs, model)
            edits, prompts = {name: for_each_sample(edit, samples) for name, edit in edits.items()}, prompts * samples
        plan = plan_of({name: edit.folded() for name, edit in edits.items()})
        framer: Frame | Framer | None = None
        if plan is not None:
            refuse_unsteerable(kwargs, model, task, plan.positional)
            framer = partial(frame_of_generation, task, prompts, width, plan.positional)
            if plan.constant:  # so λ is worked out once
                framer = Frame.of_one_request(torch.zeros(1, 1, dtype=torch.long, device=device))
        with self.steering_hooks.following(plan, framer):
            if plan is not None and kwargs.get("logits_processor"):
                kwargs["logits_processor"] = paused_around(kwargs["logits_processor"])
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
    ) -> Calibration:
        """Set the adapter's `scale` from how much it changes the model at strength 1, and return the measurements.

        The rules `"remove"` and `"cap"` get a scale of 1, unless you give `target_kl`. For `"cap"`, this sets the
        ceilings. For `"remove"`, it first adjusts a vector from `fit_icv` so that ordinary text is left alone.

        Args:
            prompts: The base model continues up to 32 of them, with a fixed seed.
            target_kl: The mean KL(base ‖ steered) over those continuations, in nats per token. By default, the scale is
                one that keeps text fluent, which means 0.3 to 1.3 nats for most vectors.
            pairs: If a higher scale makes their targets much likelier, it is used. They are ignored with `target_kl`.
            chat: Whether a chat model reads string prompts as user messages, rather than as text to continue.
        """
        adapter = self.steering.snapshot.pick(adapter_name)
        check_target_kl(target_kl)
        runner = Runner(self.base_model, batch_size=batch_size, blocks=adapter.config.blocks, repeated=True)
        adapter.config.check_variables(tokenizer)
        tokenizer = text_tokenizer(tokenizer, adapter.config.chat_template_kwargs, asked=chat_template_kwargs)
        layout, new_tokens = runner.layout, CONTINUATION_TOKENS
        encoded = encode_prompts(tokenizer, prompts, layout, chat=chat, new_tokens=new_tokens)
        examples = None
        if pairs is not None and target_kl is None:
            examples = encode_examples(tokenizer, check_pairs(pairs), layout, LEAD_IN)
        return self._calibrate(
            adapter, divergence_on(Predictor(runner, self.steering_hooks), encoded), target_kl, examples
        )

    def explain(
        self,
        tokenizer: Tokenizer,
        prompts: Iterable[Prompt] | None = None,
        *,
        adapter_name: str | None = None,
        batch_size: int | None = None,
    ) -> Explanation:
        """Find the tokens that the adapter promotes and suppresses, and each block's part in its effect.

        It takes a forward pass for each block. The adapter acts at strength 1, with no decay and no gate.

        Args:
            prompts: The base model continues up to 32 of them. By default, a small neutral set. They are user messages
                for a chat model, unless the adapter was fitted on plain text.
        """
        snapshot = self.steering.snapshot
        config = (adapter := snapshot.pick(adapter_name)).config
        runner = Runner(self.base_model, batch_size=batch_size, blocks=config.blocks, repeated=True)
        tokenizer = text_tokenizer(tokenizer, config.chat_template_kwargs)
        chat = has_chat_template(tokenizer) and (config.recipe is None or config.recipe.chat)
        prompts = neutral_prompts(chat) if prompts is None else prompts
        encoded = encode_prompts(tokenizer, prompts, runner.layout, chat=chat, new_tokens=CONTINUATION_TOKENS)
        return explain(Predictor(runner, self.steering_hooks), tokenizer, encoded, adapter, snapshot)
