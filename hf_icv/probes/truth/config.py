"""`ProbeConfig`: which probe to fit, on which texts and layers."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from hf_icv.backbone.layout import check_layers
from hf_icv.maths.vincs import Weights, check_erase
from hf_icv.probes.truth.templates import STYLES, TemplateLike, check_templates
from hf_icv.registry import TRUTH_METHODS
from hf_icv.tokens.chat import check_template_kwargs


@dataclass(frozen=True)
class ProbeConfig:
    """The immutable settings of `fit_probe`.

    Args:
        method: `"direct"`, `"vincs"`, `"crc"`, `"mean_diff"`, `"ccs"` or `"logistic"`. `"auto"` normally means
            `"direct"`. It means `"vincs"` if there are no labels, if you give clusters, or if you set a weight,
            `erase`, `templates` or `chat`.
        variance, invariance, covariance, supervision: The weights of the terms of `"vincs"`. By default (1, 2, 1, 256).
        erase: What to erase from the hidden states: `"choice"`, which is the answer word, and `"template"`. The default
            is both, or only the choice for clusters.
        templates: `"default"`, `"random"`, `"standardized"`, or a list of your own. Each of yours is a text with
            `{statement}`, whose answers are " false" and " true", or a `(text, negative answer, positive answer)`.
            `"direct"` uses no answers, and has its own default question.
        layers: The blocks to choose among. By default, all of them.
        chat: Whether to ask each template as a user's turn, with the answer as the reply.
        validation: The share of the labelled examples to hold out for testing the probe.
        seed: Seeds that split, and the restarts of `"ccs"`.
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
    chat: bool = False
    validation: float = 0.2
    seed: int = 0
    chat_template_kwargs: Mapping[str, Any] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        if self.method not in (known := ("auto", *TRUTH_METHODS)):
            raise ValueError(f"method must be one of {known}, not {self.method!r}.")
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
    def weights(self) -> Weights | None:
        """The four weights with their defaults filled in, or `None` for a method that has no weights."""
        if self.method not in ("auto", "vincs"):
            return TRUTH_METHODS.find(self.method, "method").fixed_weights
        return Weights().override(self.variance, self.invariance, self.covariance, self.supervision)


def choose_method(config: ProbeConfig, *, labelled: bool, clusters: bool) -> str:
    """The method that `"auto"` stands for."""
    if config.method != "auto":
        return config.method
    given = (config.variance, config.invariance, config.covariance, config.supervision, config.erase)
    asks_for_contrasts = any(each is not None for each in given) or config.chat or config.templates != STYLES["default"]
    return "vincs" if asks_for_contrasts or clusters or not labelled else "direct"
