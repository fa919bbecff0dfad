"""The recipe for chat: the model practises on replies that have the manner, and keeps the length that it learns."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

from hf_icv.fitting import lessons as writing
from hf_icv.fitting.calibrated import usual_layers
from hf_icv.fitting.demonstrations import Demonstration
from hf_icv.fitting.dose import CONTINUATION_TOKENS, calibrate, check_target_kl, sample_continuations, spaced
from hf_icv.fitting.examples import LEAD_IN, Examples, encode_examples
from hf_icv.fitting.fit import Learner, fit
from hf_icv.fitting.fitted import Fitted, Recipe
from hf_icv.fitting.imitation import Imitation
from hf_icv.fitting.lessons import Lesson, instructed_lessons, rewritten_lessons
from hf_icv.fitting.pool import practice_prompts
from hf_icv.fitting.teachers import ModelTeacher, Teacher
from hf_icv.models.chat import has_chat_template
from hf_icv.models.core import Tokenizer
from hf_icv.models.encoding import Encoded, Reply
from hf_icv.models.prompts import Messages, Prompt
from hf_icv.models.runner import Runner
from hf_icv.models.thoughts import split_thought
from hf_icv.models.workers import Workers
from hf_icv.quality import warn_of_quality
from hf_icv.steering.plan import steerable_layers
from hf_icv.steering.predictor import Divergence, predicting
from hf_icv.steering.rules import RULES
from hf_icv.steering.settings import Settings
from hf_icv.text.sentences import is_cut_off

_TURNING_SCALE = 0.1  # the "mlp" rule ignores a vector's length, so it is trained at the λ of the paper's code
_LESSON_TOKENS = 64  # a teacher that is a function may write any amount
_MEASURED_PROMPTS = 12
_FEWEST_PROMPTS = 20


@dataclass(frozen=True)
class Practice:
    """One run of the recipe. `teacher` and `prompts` are `None` for the model itself and the shipped pool."""

    runner: Runner
    tokenizer: Tokenizer
    settings: Settings
    teacher: Teacher | None
    prompts: Iterable[Prompt] | None
    target_kl: float | None
    seed: int
    workers: Workers

    def from_pairs(self, pairs: list[Demonstration]) -> Fitted:
        """Learn the targets that answer a prompt, and the teacher's answers as it rewrites them after the pairs."""
        settings, prompts = self._checked()
        examples = self.workers.agree(lambda: encode_examples(self.tokenizer, pairs, self.runner.layout, LEAD_IN))
        pairs = [Demonstration(prompt, *(split_thought(reply)[1] for reply in replies)) for prompt, *replies in pairs]
        targets = [
            Reply(target.text) if is_cut_off(pair.target, pair.source) else target
            for pair, target in zip(pairs, examples.targets, strict=True)
            if pair.prompt is not None
        ]
        for index, target in enumerate(examples.targets):
            what = f"The prompt of pairs[{index}] with {CONTINUATION_TOKENS} new tokens"
            self.runner.layout.check_room(target.text.start, CONTINUATION_TOKENS, what)
        lessons = rewritten_lessons(self._writer(), prompts, pairs, self.workers)
        constants = {"shots": writing.SHOTS, "answer_tokens": writing.ANSWER_TOKENS}
        return self._learn("practice", settings, targets, lessons, len(pairs), constants)

    def from_instruction(self, instruction: str) -> Fitted:
        """Learn the teacher's replies under the instruction."""
        if not isinstance(instruction, str) or not instruction.strip():
            raise ValueError(f"instruction must be a sentence such as 'Talk like a pirate.', not {instruction!r}.")
        settings, prompts = self._checked()
        lessons = instructed_lessons(self._writer(), prompts, self.workers.agree(instruction.strip), self.workers)
        return self._learn("instruction", settings, [], lessons, 0, {})

    def _writer(self) -> Teacher:
        return self.teacher or ModelTeacher(self.runner, self.tokenizer)

    def _checked(self) -> tuple[Settings, list[Messages]]:
        """The settings with their layers, and the prompts, before any time goes into the fit."""
        layout = self.runner.layout
        if not has_chat_template(self.tokenizer):
            raise ValueError(
                "Practising needs a chat model, and this tokenizer has no chat template. Use the model's "
                "instruction-tuned version, or from_demonstrations with method='preference'."
            )
        if RULES[self.settings.rule].takes_away:
            raise ValueError(
                f"Practice teaches a manner, and rule={self.settings.rule!r} takes one away. Fit its direction from "
                "pairs, with method='mean'."
            )
        check_target_kl(self.target_kl)
        layers = usual_layers(self.settings, layout, (0.0, 1.0))
        settings = replace(self.settings, layers=layers, scale=_TURNING_SCALE if self.settings.rule == "mlp" else 1.0)
        steerable_layers(settings, layers, layout)
        room = writing.REPLY_TOKENS if self.prompts is None else CONTINUATION_TOKENS
        prompts = self.workers.agree(
            partial(practice_prompts, self.tokenizer, self.prompts, layout, room), settings, self.seed
        )
        if len(prompts) < _FEWEST_PROMPTS:
            cause = "fit this model's context and template" if self.prompts is None else "were given"
            warn_of_quality(
                f"Only {len(prompts)} practice prompts {cause}, which the adapter may learn by heart. Give about "
                "a hundred short ones as prompts, or use method='preference'."
            )
        return settings, prompts

    def _learn(
        self,
        method: str,
        settings: Settings,
        targets: list[Reply],
        lessons: list[Lesson],
        demonstrations: int,
        constants: dict[str, int],
    ) -> Fitted:
        examples = Examples([], targets, paired=False, replies=True, lessons=list(map(self._encode, lessons)))
        if not targets and not lessons:
            raise ValueError("There is nothing to practise on. Give the pairs prompts, or a larger model as teacher.")
        # A decay is there to weaken the vector, which must not learn to make up for it.
        objective = Imitation(replace(settings, decay=None), self.seed)
        found = fit(examples, objective, Learner(self.runner, settings.layers or [], self.workers))

        contexts = [text.context for text in examples.lessons or [target.text for target in targets]]
        with predicting(self.runner.for_many_passes()) as predictor:
            edit, contexts = predictor.edit(settings, found.vector), list(spaced(contexts, _MEASURED_PROMPTS))
            if self.target_kl is None:
                divergence = Divergence(predictor, sample_continuations(self.runner, contexts))
                kl = divergence(edit.with_settings(decay=None)).kl
            else:
                settings, curve = calibrate(predictor, settings, found.vector, contexts, self.target_kl)
                kl = curve.kl
        recipe = Recipe(
            method=method,
            read=None,
            examples=demonstrations,
            chat=True,
            seed=self.seed,
            lessons=len(lessons),
            losses=tuple(round(loss, 3) for loss in found.losses),
            teacher=None if self.teacher is None else self.teacher.name,
            constants=objective.constants() | constants | {"reply_tokens": writing.REPLY_TOKENS},
        )
        return Fitted(settings, found.vector, kl, recipe)

    def _encode(self, lesson: Lesson) -> Encoded:
        layout = self.runner.layout
        reply = layout.task.encode(self.tokenizer, lesson.reply, lesson.prompt, chat=True)
        text = reply.closed if lesson.ends else reply.text
        return Encoded(text.ids[: text.start + _LESSON_TOKENS][: layout.context], text.start)
