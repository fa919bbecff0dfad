"""`ProbeConfig`: which probe to fit, on which texts and layers."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from hf_icv.backbone.layout import check_layers
from hf_icv.maths.vincs import CONCEPTS, Weights, check_erase, default_weights
from hf_icv.probes.truth.templates import STYLES, TemplateLike, check_templates
from hf_icv.registry import TRUTH_METHODS
from hf_icv.tokens.chat import check_template_kwargs

CONTRASTS = ("auto", "negations", "answers")


@dataclass(frozen=True)
class ProbeConfig:
    """The immutable settings of `fit_probe`.

    Args:
        method: `"direct"`, `"vincs"`, `"crc"`, `"mean_diff"`, `"ccs"` or `"logistic"`. `"auto"` means `"direct"`
            if the labels are enough. It means `"vincs"` with few labels or none, with negations or clusters, or if you
            set one of that method's options.
        variance, invariance, covariance, supervision: The weights of the terms of `"vincs"`. By default (1, 2, 1, 256),
            and with `whiten` (1, 2, 1, 4).
        erase: What to erase from the hidden states: `"choice"`, which is the answer word, and `"template"`. The default
            is both, or only the choice for clusters and negations.
        templates: `"default"`, `"random"`, `"standardized"`, or a list of your own. Each of yours is a text with
            `{statement}`, whose answers are " false" and " true", or a `(text, negative answer, positive answer)`.
            `"direct"` uses no answers, and has its own default question.
        layers: The blocks to choose among. By default, all of them.
        contrast: What a statement is compared with: its negation (`"negations"`), or another answer to a template
            (`"answers"`). `"auto"` takes negations if you give them or a teacher, or if a chat model has few labels or
            none to learn from and `erase`, `templates` and `chat` are unset.
        whiten: Whether `"vincs"` measures its terms against the noise. By default it does for negations, and follows
            the published equations for answers.
        chat: Whether to ask each template as a user's turn, with the answer as the reply.
        validation: The share of the labelled examples to hold out for testing the probe.
        seed: Seeds that split, the search for groups, and the restarts of `"ccs"`.
    """

    method: str = "auto"
    variance: float | None = None
    invariance: float | None = None
    covariance: float | None = None
    supervision: float | None = None
    erase: Iterable[str] | None = None
    templates: str | Iterable[TemplateLike] = "default"
    layers: Iterable[int] | None = None
    _: KW_ONLY
    contrast: str = "auto"
    whiten: bool | None = None
    chat: bool = False
    validation: float = 0.2
    seed: int = 0
    chat_template_kwargs: Mapping[str, Any] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        if self.method not in (known := ("auto", *TRUTH_METHODS)):
            raise ValueError(f"method must be one of {known}, not {self.method!r}.")
        if self.contrast not in CONTRASTS:
            raise ValueError(f"contrast must be one of {CONTRASTS}, not {self.contrast!r}.")
        if self.whiten and self.method not in ("auto", "vincs"):
            raise ValueError(f"whiten is an option of method='vincs', not of {self.method!r}.")
        if not 0 < self.validation < 1:
            raise ValueError(f"validation is a share between 0 and 1, such as 0.2, not {self.validation}.")
        given = (self.variance, self.invariance, self.covariance, self.supervision)
        if self.method not in ("auto", "vincs") and any(weight is not None for weight in given):
            raise ValueError(f"method={self.method!r} takes no weights. Leave them out, or use method='vincs'.")
        Weights().override(*given)
        object.__setattr__(self, "chat_template_kwargs", check_template_kwargs(self.chat_template_kwargs))
        object.__setattr__(self, "templates", check_templates(self.templates))
        object.__setattr__(self, "erase", None if self.erase is None else check_erase(self.erase))
        object.__setattr__(self, "layers", None if self.layers is None else tuple(check_layers(self.layers)))
        if self.erase and self.method != "auto" and not TRUTH_METHODS.find(self.method, "method").reads_answers:
            raise ValueError(f"method={self.method!r} reads no answers, so it erases none. Leave erase out.")

    @property
    def asks_for_answers(self) -> bool:
        """Whether it sets how answers to templates are compared."""
        return self.contrast == "answers" or self.erase is not None or self.chat or self.templates != STYLES["default"]

    @property
    def weights(self) -> Weights | None:
        """The four weights with their defaults filled in, or `None` for a method that has no weights."""
        if self.method not in ("auto", "vincs"):
            return TRUTH_METHODS.find(self.method, "method").fixed_weights
        given = (self.variance, self.invariance, self.covariance, self.supervision)
        return default_weights(whiten=self.whiten).override(*given)


def settle_method(
    config: ProbeConfig, *, labelled: bool, clusters: bool = False, negations: bool = False
) -> ProbeConfig:
    """The config with its `method`, `erase` and `whiten` filled in."""
    name = config.method
    if name == "auto":
        weighted = any(getattr(config, term) is not None for term in (*Weights._fields, "whiten"))
        name = "vincs" if weighted or config.asks_for_answers or clusters or negations or not labelled else "direct"
    method = TRUTH_METHODS.find(name, "method")
    usual = () if not method.reads_answers else ("choice",) if clusters or negations else CONCEPTS
    whiten = (negations or None) if config.whiten is None and name == "vincs" else config.whiten
    config = replace(config, method=name, erase=usual if config.erase is None else config.erase, whiten=whiten)
    if not labelled and method((), config.chat).needs_labels(config):
        raise ValueError(
            f"method={name!r} learns from labels alone here, and there are none. Give labels, or use "
            "'crc', 'ccs', or 'vincs' with a variance or covariance weight."
        )
    return config
