"""The `"practice"` method: a teacher writes many replies in the style, and an adapter learns to write them."""

import hashlib
import reprlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from torch import Tensor

from hf_icv.backbone.core import require_head
from hf_icv.fit.calibration import CONTINUATION_TOKENS, measure, spaced
from hf_icv.fit.examples import LEAD_IN, Demonstration, Instructions, check_prompts, encode_examples, encode_prompts
from hf_icv.fit.method import FitRequest, Fitted, Method, Recipe
from hf_icv.fit.methods.practice.lessons import Exercise, Lesson, Notebook
from hf_icv.fit.methods.practice.replies import Writer
from hf_icv.fit.methods.practice.rewriting import SHOTS, shortens
from hf_icv.fit.prompts import REPLY_TOKENS, Kind, pool
from hf_icv.fit.training import Group, Imitation
from hf_icv.interventions.low_rank import LowRank
from hf_icv.interventions.shifts import TurnMlp
from hf_icv.passes.teachers import ModelTeacher, Teacher, make_teacher
from hf_icv.quality import warn_of_quality
from hf_icv.runtime.predictor import predicting
from hf_icv.text.passages import structure_of
from hf_icv.text.repeats import before_looping
from hf_icv.text.sentences import is_cut_off
from hf_icv.tokens.chat import has_chat_template
from hf_icv.tokens.encoding import Encoded
from hf_icv.tokens.prompts import Messages, as_turns, question_of, split_thought

_TURNING_SCALE = 0.1  # the "mlp" rule ignores a vector's length, so it is trained at the λ of the paper's code
_SHORT_PER_STEP, _KEPT_PER_STEP = 6, 3  # beside one of the user's targets and one long reply
_LONG_WEIGHT, _KEPT_WEIGHT = 5.0, 1.5  # beside 1 for a short reply
_LONGEST_REPLY = {"short": 64, "long": 192, "code": 96, "exact": 64}  # in tokens, so that memory is bounded
_FEWEST_PROMPTS = 20
_OPPOSED_PROMPTS = {"short": 64, "long": 8}  # half the usual numbers, since each is answered twice
_WEAKEST, _STRONGEST = 0.6, 1.1  # the strengths at which opposed instructions are trained


class Practice(Method):
    """From pairs, the teacher answers each practice prompt and rewrites its answer after them. From an instruction, it
    answers under that."""

    fits = LowRank
    usual_rule = "low-rank"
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
        self.is_opposed = isinstance(request.given, Instructions) and bool(request.given.opposites)
        self.student = ModelTeacher(self.runner, request.tokenizer, request.workers)
        self.teacher: Teacher = self.student
        if request.teacher is not None:
            options = self.runner.batch_size, request.chat_template_kwargs, request.workers
            self.teacher = make_teacher(request.teacher, *options)

    def fit(self) -> Fitted:
        request, given = self.request, self.request.given
        constants = {f"{kind}_tokens": tokens for kind, tokens in REPLY_TOKENS.items()}
        pairs: list[Demonstration] = []
        sources: list[Encoded] = []
        targets: list[Encoded] = []
        if isinstance(given, Instructions):
            told = request.workers.same_in_all(lambda: given)
            style = "\n".join(told.wordings) + "".join(f"\0{text}" for text in told.opposites)
            (writer := self._writer(style, pairs)).from_instructions(told)
        else:
            pairs, sources, targets = self._prepare_pairs(cast(list[Demonstration], given))
            (writer := self._writer(repr(sorted(pair[1:] for pair in pairs)), pairs)).from_pairs(pairs)
            constants |= {"shots": SHOTS}
        lessons = [each for each in writer.notebook.lessons if each.reply]
        if not self.is_opposed and any(each.strength < 0 for each in lessons):
            raise ValueError("The practice file has replies for strength -1. Give an opposite, or remove those lines.")
        groups = self._opposed_groups(lessons) if self.is_opposed else self._groups(lessons, targets)
        if not (styled := next((group.texts for group in groups[:3] if group.texts), None)):
            raise ValueError("There is nothing to practise on. Give the pairs prompts, or a larger model as teacher.")

        # A decay is there to weaken the edit, which must not learn to make up for it.
        imitation = Imitation(replace(self.settings, decay=None), request.seed)
        imitation = replace(imitation, weakest=_WEAKEST, strongest=_STRONGEST) if self.is_opposed else imitation
        trained, losses = imitation.train(self.runner, self.layers, groups, request.workers)
        if isinstance(trained, LowRank) and not self.is_opposed:
            # The opposite of brief is long, so that end must have seen long replies, or it fills them with loops.
            answered = writer.with_whole_answers() if shortens(pairs) else lessons
            plain = self._plain_groups(answered, sources, kept=groups[-1].texts)
            trained = imitation.train_negative_end(self.runner, trained, plain, request.workers) if plain else trained
        intervention = trained.map(Tensor.cpu)
        with predicting(self.runner.for_many_passes()) as predictor:
            prompts = [text.context for text in styled]
            settings, kl = measure(predictor, prompts, self.settings, intervention, request.target_kl)
        teacher = None if request.teacher is None else self.teacher.name
        recipe = Recipe(
            method="instruction" if isinstance(given, Instructions) else "practice",
            read=None,
            examples=len(pairs),
            chat=True,
            seed=request.seed,
            lessons=len(lessons),
            losses=tuple(round(loss, 3) for loss in losses),
            teacher="the practice file's makers" if writer.notebook.had_replies else teacher,
            constants=imitation.constants() | constants,
        )
        return Fitted(settings, intervention, kl, recipe)

    def _groups(self, lessons: Sequence[Lesson], targets: list[Encoded]) -> list[Group]:
        """What each step trains on. The first three have the style."""
        short, long, kept = self._by_kind(lessons)
        return [
            Group(short, _SHORT_PER_STEP),
            Group(targets, 1 if short else _SHORT_PER_STEP),
            Group(long, 1, _LONG_WEIGHT, loops=True),
            Group(kept, _KEPT_PER_STEP, _KEPT_WEIGHT),
        ]

    def _plain_groups(self, lessons: Sequence[Lesson], sources: list[Encoded], kept: Sequence[Encoded]) -> list[Group]:
        """For strength −1, which should write the pairs' sources, and otherwise stay as fluent as the base model."""
        plain = [each.having(reply=before_looping(each.answer), ends=False) for each in lessons if each.answer]
        short, long, _ = self._by_kind(plain)
        groups = [Group(sources or short, 2), Group(long, 1, _LONG_WEIGHT, loops=True), Group(kept, 2)]
        return [group._replace(sign=-1) for group in groups if group.texts]

    def _opposed_groups(self, lessons: Sequence[Lesson]) -> list[Group]:
        """Groups of one size are drawn alike, so a step has both sides' replies to the same prompts."""
        (short, long, kept), (against, long_against, _) = (
            self._by_kind([each for each in lessons if each.strength == sign]) for sign in (1, -1)
        )
        return [
            Group(short, 4),
            Group(against, 4, sign=-1),
            Group(long, 1, _LONG_WEIGHT / 2, loops=True),
            Group(long_against, 1, _LONG_WEIGHT / 2, loops=True, sign=-1),
            Group(kept, 2),
            Group(kept[::-1], 2, sign=-1),
        ]

    def _by_kind(self, lessons: Sequence[Lesson]) -> tuple[list[Encoded], list[Encoded], list[Encoded]]:
        """The short replies, the long ones, and those that must stay as they are."""
        texts = {kind: self._encode([each for each in lessons if each.kind == kind]) for kind in REPLY_TOKENS}
        return texts["short"], texts["long"], texts["code"] + texts["exact"]

    def _writer(self, style: str, pairs: Sequence[Demonstration]) -> Writer:
        request, digest = self.request, hashlib.sha256(style.encode(errors="replace")).hexdigest()[:12]
        prompts = request.workers.same_in_all(partial(self._prompts, pairs), self.settings, request.seed)
        if (count := sum(each.kind == "short" and each.strength > 0 for each in prompts)) < _FEWEST_PROMPTS:
            cause = "fit this model's context and template" if request.prompts is None else "were given"
            warn_of_quality(
                f"Only {count} practice prompts {cause}, which the adapter may learn by heart. Give about "
                "a hundred short ones as prompts, or use method='preference'."
            )
        return Writer(Notebook(prompts, digest, request.practice_file, request.workers), self.teacher, self.student)

    def _prompts(self, pairs: Sequence[Demonstration]) -> list[Exercise]:
        """The user's prompts replace the pool's short ones. For opposed instructions, the pool tops them up."""
        tokenizer, own = self.request.tokenizer, self._own_prompts()
        prompts = {kind: pool(tokenizer, self.layout, kind, tokens) for kind, tokens in REPLY_TOKENS.items()}
        if self.is_opposed:
            short = own + pool(tokenizer, self.layout, "open", REPLY_TOKENS["short"])
            del short[max(len(own), _OPPOSED_PROMPTS["short"]) :]
            prompts["short"] = [*short, *spaced(prompts["short"], _OPPOSED_PROMPTS["short"] - len(short))]
            prompts["long"] = list(spaced(prompts["long"], _OPPOSED_PROMPTS["long"]))
        elif own:
            prompts["short"] = own
        if sum(_changes_structure(pair) for pair in pairs) > len(pairs) / 2:  # then that is the style
            del prompts["code"], prompts["exact"]
        return [
            Exercise(kind, turns, strength)
            for kind, chats in prompts.items()
            for turns in chats
            for strength in ((1, -1) if self.is_opposed and kind in _OPPOSED_PROMPTS else (1,))
        ]

    def _own_prompts(self) -> list[Messages]:
        """They must all suit the model."""
        if self.request.prompts is None:
            return []
        checked = check_prompts(self.request.prompts)
        encode_prompts(self.request.tokenizer, checked, self.layout, chat=True, new_tokens=CONTINUATION_TOKENS)
        return list(map(as_turns, checked))

    def _prepare_pairs(self, pairs: list[Demonstration]) -> tuple[list[Demonstration], list[Encoded], list[Encoded]]:
        """The pairs without their thoughts, and the tokens of the sources and the targets that answer a prompt."""
        encode = partial(encode_examples, self.request.tokenizer, pairs, self.layout, LEAD_IN)
        examples = self.request.workers.same_in_all(encode)
        for index, target in enumerate(examples.targets):
            what = f"The prompt of pairs[{index}] with {CONTINUATION_TOKENS} new tokens"
            self.layout.check_room(target.text.start, CONTINUATION_TOKENS, what)
        pairs = [Demonstration(prompt, *(split_thought(reply)[1] for reply in replies)) for prompt, *replies in pairs]
        # That the pairs all happen to be short must not be learnt, so they end the turn only if they shorten it.
        ends = shortens(pairs)
        sources, targets = [], []
        for pair, source, target in zip(pairs, examples.sources, examples.targets, strict=True):
            if pair.prompt is not None:
                closes = ends and not is_cut_off(pair.target, pair.source)
                sources.append(self._cut(source.text, "long"))
                targets.append(self._cut(target.closed if closes else target.text, "long"))
        return pairs, sources, targets

    def _encode(self, lessons: Sequence[Lesson]) -> list[Encoded]:
        replies = self.layout.task.encode(self.request.tokenizer, [(each.turns, each.reply or "") for each in lessons])
        texts = []
        for each, reply in zip(lessons, replies, strict=True):
            text = reply.closed if each.ends else reply.text
            self.layout.check_room(text.start, 1, f"The practice prompt {reprlib.repr(question_of(each.prompt))}")
            texts.append(self._cut(text, each.kind))
        return texts

    def _cut(self, text: Encoded, kind: Kind) -> Encoded:
        return Encoded(text.ids[: text.start + _LONGEST_REPLY[kind]][: self.layout.context], text.start)


def _changes_structure(pair: Demonstration) -> bool:
    return bool(before := structure_of(pair.source)) and before != structure_of(pair.target)
