"""The `"practice"` method: a teacher writes many replies in the style, and a vector is trained to write them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from hf_icv.backbone.core import require_head
from hf_icv.fit.calibration import CONTINUATION_TOKENS, calibrate, divergence_on, spaced
from hf_icv.fit.examples import LEAD_IN, Demonstration, encode_examples
from hf_icv.fit.method import FitRequest, Fitted, Method, Recipe
from hf_icv.fit.methods.practice.replies import (
    ANSWER_TOKENS,
    REPLY_TOKENS,
    SHOTS,
    PracticeReply,
    instructed_replies,
    rewritten_replies,
)
from hf_icv.fit.methods.practice.teachers import ModelTeacher, Teacher, make_teacher
from hf_icv.fit.prompts import practice_prompts
from hf_icv.fit.training import Imitation
from hf_icv.interventions.base import Intervention
from hf_icv.interventions.shifts import TurnMlp
from hf_icv.quality import warn_of_quality
from hf_icv.runtime.predictor import predicting
from hf_icv.runtime.settings import Settings
from hf_icv.text.sentences import is_cut_off
from hf_icv.tokens.chat import has_chat_template
from hf_icv.tokens.encoding import Encoded
from hf_icv.tokens.prompts import Messages, split_thought

_TURNING_SCALE = 0.1  # the "mlp" rule ignores a vector's length, so it is trained at the λ of the paper's code
_LONGEST_REPLY = 64  # in tokens. A teacher that is a function may write any amount.
_MEASURED_PROMPTS = 12
_FEWEST_PROMPTS = 20


class Practice(Method):
    """From pairs, the teacher answers each practice prompt and rewrites its answer after them. From an instruction, it
    answers under that."""

    uses_teacher = True

    def __init__(self, request: FitRequest) -> None:
        super().__init__(request)
        if request.read == "last":
            raise ValueError("method='practice' reads no activations, so read='last' would do nothing. Leave it out.")
        require_head(self.runner.model, "method='practice'")
        if not has_chat_template(request.tokenizer):
            raise ValueError(
                "Practising needs a chat model, and this tokenizer has no chat template. Use the model's "
                "instruction-tuned version, or from_demonstrations with method='preference'."
            )
        if request.settings.rule_class.takes_away:
            raise ValueError(
                f"Practice teaches a style, and rule={request.settings.rule!r} takes one away. Fit its direction from "
                "pairs, with method='mean'."
            )
        self.layers = self.layers_between(0.0, 1.0)
        scale = _TURNING_SCALE if request.settings.rule_class is TurnMlp else 1.0
        self.settings = replace(request.settings, layers=self.layers, scale=scale)
        self.teacher: Teacher = ModelTeacher(self.runner, request.tokenizer)
        if request.teacher is not None:
            self.teacher = make_teacher(request.teacher, self.runner.batch_size, request.chat_template_kwargs)

    def fit(self) -> Fitted:
        request, given, prompts = self.request, self.request.given, self._prompts()
        constants = {"reply_tokens": REPLY_TOKENS}
        pairs: list[Demonstration] = []
        targets: list[Encoded] = []
        if isinstance(given, str):
            instruction = request.workers.same_in_all(lambda: given.strip())
            written = instructed_replies(self.teacher, prompts, instruction, request.workers)
        else:
            pairs, targets = self._prepare_pairs(cast(list[Demonstration], given))
            written = rewritten_replies(self.teacher, prompts, pairs, request.workers)
            constants |= {"shots": SHOTS, "answer_tokens": ANSWER_TOKENS}
        if not targets and not written:
            raise ValueError("There is nothing to practise on. Give the pairs prompts, or a larger model as teacher.")

        # A decay is there to weaken the vector, which must not learn to make up for it.
        imitation, replies = Imitation(replace(self.settings, decay=None), request.seed), self._encode(written)
        directions, losses = imitation.train(self.runner, self.layers, replies, targets, request.workers)
        intervention = self.settings.rule_class(self.layers, directions=directions.cpu())
        settings, kl = self._measure(intervention, [text.context for text in replies or targets])
        recipe = Recipe(
            method="instruction" if isinstance(given, str) else "practice",
            read=None,
            examples=len(pairs),
            chat=True,
            seed=request.seed,
            lessons=len(replies),
            losses=tuple(round(loss, 3) for loss in losses),
            teacher=None if request.teacher is None else self.teacher.name,
            constants=imitation.constants() | constants,
        )
        return Fitted(settings, intervention, kl, recipe)

    def _prompts(self) -> list[Messages]:
        request = self.request
        room = REPLY_TOKENS if request.prompts is None else CONTINUATION_TOKENS
        find = partial(practice_prompts, request.tokenizer, request.prompts, self.layout, room)
        prompts = request.workers.same_in_all(find, self.settings, request.seed)
        if len(prompts) < _FEWEST_PROMPTS:
            cause = "fit this model's context and template" if request.prompts is None else "were given"
            warn_of_quality(
                f"Only {len(prompts)} practice prompts {cause}, which the adapter may learn by heart. Give about "
                "a hundred short ones as prompts, or use method='preference'."
            )
        return prompts

    def _prepare_pairs(self, pairs: list[Demonstration]) -> tuple[list[Demonstration], list[Encoded]]:
        """The pairs without their thoughts, and the tokens of the targets that answer a prompt."""
        encode = partial(encode_examples, self.request.tokenizer, pairs, self.layout, LEAD_IN)
        targets = self.request.workers.same_in_all(encode).targets
        for index, target in enumerate(targets):
            what = f"The prompt of pairs[{index}] with {CONTINUATION_TOKENS} new tokens"
            self.layout.check_room(target.text.start, CONTINUATION_TOKENS, what)
        pairs = [Demonstration(prompt, *(split_thought(reply)[1] for reply in replies)) for prompt, *replies in pairs]
        return pairs, [
            target.text if is_cut_off(pair.target, pair.source) else target.closed
            for pair, target in zip(pairs, targets, strict=True)
            if pair.prompt is not None
        ]

    def _encode(self, written: Sequence[PracticeReply]) -> list[Encoded]:
        replies = self.layout.task.encode(self.request.tokenizer, [(each.prompt, each.reply) for each in written])
        texts = (reply.closed if each.ends else reply.text for each, reply in zip(written, replies, strict=True))
        return [Encoded(text.ids[: text.start + _LONGEST_REPLY][: self.layout.context], text.start) for text in texts]

    def _measure(self, intervention: Intervention, prompts: Sequence[tuple[int, ...]]) -> tuple[Settings, float]:
        """The settings and their KL. Training has set the vector's size, so only a `target_kl` changes the scale."""
        with predicting(self.runner.for_many_passes()) as predictor:
            divergence = divergence_on(predictor, spaced(prompts, _MEASURED_PROMPTS))
            if self.request.target_kl is None:
                return self.settings, divergence(predictor.edit(replace(self.settings, decay=None), intervention)).kl
            settings, found = calibrate(divergence, self.settings, intervention, self.request.target_kl)
        return settings, found.kl
