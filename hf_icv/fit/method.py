"""`Method`: a way to fit an adapter. `fit_adapter` chooses one, and runs it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, get_args

from hf_icv.backbone.workers import Workers
from hf_icv.fit.calibration import check_target_kl
from hf_icv.fit.choices import answers_of
from hf_icv.fit.examples import Demonstrations, Instructions, Unpaired, are_replies
from hf_icv.interventions.base import Intervention, VectorIntervention
from hf_icv.passes.capture import Read
from hf_icv.passes.runner import Runner
from hf_icv.records import Count, Name, Record, optional
from hf_icv.registry import METHODS
from hf_icv.runtime.plan import steerable_layers
from hf_icv.runtime.settings import Settings
from hf_icv.tokens.chat import has_chat_template
from hf_icv.tokens.prompts import Prompt
from hf_icv.tokens.tokenizing import Tokenizer


@dataclass(frozen=True)
class FitRequest:
    """All that a user gave for a fit. The fields mean what the keywords of `from_demonstrations` do."""

    runner: Runner
    tokenizer: Tokenizer
    given: Demonstrations | Instructions
    settings: Settings
    workers: Workers
    method: str | None = None
    read: Read | None = None
    prompts: Iterable[Prompt] | None = None
    teacher: Any = None
    practice_file: Any = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    target_kl: float | None = None
    seed: int = 0
    rule_is_open: bool = False
    """Whether the method chooses the rule, in place of the one in `settings`."""


class Recipe(Record):
    """A record of how an adapter was fitted, kept as `config.recipe`. It holds no demonstration and no instruction."""

    method: Name
    read: Name | None
    examples: Count
    """The number of demonstrations."""
    chat: bool
    """Whether it was fitted on chat replies."""
    seed: int
    files: tuple[Name, ...] = optional(())
    """The names of the files that an imported vector was read from."""
    lessons: Count | None = optional()
    """The number of practice replies."""
    losses: tuple[float, ...] | None = optional()
    """The loss at each training step."""
    teacher: Name | None = optional()
    """Who wrote the practice replies, unless the model itself did."""
    constants: dict[str, int | float] | None = optional()
    """The hyperparameters of the training."""


class Fitted(NamedTuple):
    """All that an adapter needs."""

    settings: Settings
    """Those of the request, with the layers and the scale."""
    intervention: Intervention
    kl: float | None
    recipe: Recipe


class Method(ABC):
    """A way to fit an adapter. Its name in `hf_icv.registry.METHODS` is what users give as `method`.

    Building one refuses a request that does not suit it, before any time goes into the fit.
    """

    fits: ClassVar[Any] = VectorIntervention
    """The kind of intervention whose tensors it finds. A rule may use only some of them."""
    usual_rule: ClassVar[str] = "add"
    needs_pairs: ClassVar[bool] = True
    uses_teacher: ClassVar[bool] = False

    def __init__(self, request: FitRequest) -> None:
        self.request, self.runner, self.layout = request, request.runner, request.runner.layout
        method = f"method={request.method!r}"
        if request.read not in (None, *get_args(Read)):
            raise ValueError(f"read must be one of {get_args(Read)}, not {request.read!r}.")
        for what, given in (("a teacher", request.teacher), ("a practice file", request.practice_file)):
            if given is not None and not self.uses_teacher:
                raise ValueError(f"{method} has no use for {what}. Give pairs, and leave method out.")
        if isinstance(request.given, Unpaired) and self.needs_pairs:
            raise ValueError(f"{method} needs pairs. For unpaired examples, use method='mean'.")
        if not request.settings.rule_class.shapes.items() <= self.fits.shapes.items():
            raise ValueError(f"{method} does not find the tensors of rule={request.settings.rule!r}. Use another.")
        check_target_kl(request.target_kl)

    @abstractmethod
    def fit(self) -> Fitted:
        """Find the tensors, and the scale at which strength 1 is right."""

    def layers_between(self, low: float, high: float) -> list[int]:
        """The blocks that were asked for, or else those between two shares of the depth.

        Block 0 is left out where there is another, since llama.cpp cannot steer it.
        """
        settings, depth = self.request.settings, self.layout.depth
        first = max(int(low * depth), int(depth > 1))
        usual = [layer for layer in range(first, max(int(high * depth), first + 1)) if layer not in self.layout.idle]
        layers = self.layout.resolve(settings.layers or usual)
        return steerable_layers(replace(settings, layers=layers), layers, self.layout)


def fit_adapter(request: FitRequest) -> Fitted:
    """By the method that the request names, or else by the one that measured best on such examples."""
    request = replace(request, method=_usual_method(request) if request.method is None else request.method)
    method = METHODS.find(request.method, "method")
    if request.rule_is_open:
        request = replace(request, settings=replace(request.settings, rule=method.usual_rule))
    return method(request).fit()


def _usual_method(request: FitRequest) -> str:
    given = request.given
    if isinstance(given, Instructions):
        return "practice"
    if isinstance(given, Unpaired) or request.settings.rule_class.takes_away or not request.runner.generates:
        return "mean"
    chat_replies = has_chat_template(request.tokenizer) and are_replies(given) and request.read == "mean"
    taught = (request.teacher, request.practice_file) != (None, None) or request.settings.rule == "low-rank"
    if answers_of(given) and not taught and request.read == "mean" and request.settings.rule in ("add", "norm"):
        return "choices"
    return "practice" if chat_replies or taught else "preference"
