"""`Report`: what `evaluate` measured, as a table, JSON or a plot."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field

from hf_icv.records import Count, Record, optional
from hf_icv.store.findings import Finding, Picture, Table, as_label, panels

_CARD_SAMPLES = 4
_TITLES = {
    "clean": "Clean successes",
    "gain": "Held-out gain (nats a token)",
    "perplexity": "Median perplexity",
    "kl": "KL from the base model (nats)",
}


class Estimate(Record):
    """A `value`, with its 95% interval from `low` to `high`."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2f} ({self.low:.2f} to {self.high:.2f})"


class Sample(Record):
    """A prompt, and the text that was generated for it."""

    prompt: str
    text: str
    faults: tuple[str, ...]
    """The checks that it failed, by the names of their fields, such as "fluent" or "json_right"."""


class SideEffects(Record):
    """How real work fares, on a few built-in requests of each kind. Each `Estimate` is a share of those requests."""

    length: float
    """The median number of tokens in a long reply."""
    late_style: Estimate | None = None
    """Long replies whose second half has the style. It is `None` if there was nothing to judge that by."""
    varied: Estimate
    """Long replies that do not loop."""
    json_right: Estimate
    code_right: Estimate
    format_right: Estimate
    facts_right: Estimate
    samples: tuple[Sample, ...]
    """One for each request."""


class Result(Record):
    """The figures for one strength or one baseline. A figure that was not measured is `None`.

    `attribute`, `fluent`, `varied`, `on_topic` and `keeps_answer` are the shares of outputs that pass each check, and
    `clean` is the share that pass them all. The printed table shows `varied` as "No loop".
    """

    name: str
    strength: float | None
    """0 for the base model, and `None` for the other baselines."""
    clean: Estimate | None
    attribute: Estimate | None
    fluent: Estimate
    varied: Estimate
    on_topic: Estimate | None
    keeps_answer: Estimate | None = optional()
    preferred: Estimate | None = None
    """The share of held-out pairs whose target is likelier per token than their source."""
    gain: Estimate | None = None
    """How much log p(target) − log p(source) rises over the base model's, on average, in nats per token."""
    kl: float | None = None
    perplexity: float
    """The median, under the base model."""
    repetition: float
    """The mean share of token bigrams that are repeats."""
    samples: tuple[Sample, ...]
    """One for each prompt."""
    side_effects: SideEffects | None = optional()
    """In chat, for the base model, the strength nearest to 1, and the prompts."""


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "clean": ("Clean successes", str),
    "attribute": ("Attribute", lambda share: f"{share.value:.2f}"),
    "fluent": ("Fluent", lambda share: f"{share.value:.2f}"),
    "varied": ("No loop", lambda share: f"{share.value:.2f}"),
    "on_topic": ("On topic", lambda share: f"{share.value:.2f}"),
    "keeps_answer": ("Keeps the answer", lambda share: f"{share.value:.2f}"),
    "preferred": ("Target preferred", str),
    "gain": ("Gain (nats a token)", str),
    "kl": ("KL", "{:.2f}".format),
    "perplexity": ("Perplexity", "{:.1f}".format),
    "repetition": ("Repetition", "{:.2f}".format),
}

_SIDE_EFFECTS = {
    "late_style": "Style in second half",
    "varied": "No loop",
    "json_right": "JSON",
    "code_right": "Code",
    "format_right": "Format",
    "facts_right": "Facts",
}


class Report(Finding):
    """The results of `evaluate`. Print it for a table.

    `prompts` and `pairs` say how many of each were used, and `judge` describes the judge.
    """

    field: ClassVar[str] = "evaluation"

    judge: str | None
    prompts: Count
    pairs: Count
    max_new_tokens: Count
    temperature: float
    seed: int
    results: Annotated[tuple[Result, ...], Field(min_length=1, max_length=256)]
    """One for the base model, for each strength and for each baseline."""

    def at(self, strength: float) -> Result:
        """The result at one of the strengths that were measured. 0 is the base model."""
        found = {result.strength: result for result in self.results if result.strength is not None}
        if strength not in found:
            raise ValueError(f"Strength {strength} was not measured. Choose from {list(found)}.")
        return found[strength]

    def plot(self, file: Picture) -> None:
        """Plot the main figures against strength, to a path or a binary file. This needs the `plot` extra."""
        draw([result.model_dump() for result in self.results], file)

    def table(self) -> Table:
        """The printed table, as column names and rows. It has only the figures that were measured."""
        shown = [name for name in _COLUMNS if all(getattr(result, name) is not None for result in self.results)]
        rows = [[result.name, *(_COLUMNS[name][1](getattr(result, name)) for name in shown)] for result in self.results]
        return ["Condition", *(_COLUMNS[name][0] for name in shown)], rows

    def side_effect_table(self) -> Table:
        """As `table`, for the side effects. It has no rows if they were not measured."""
        found = [(result.name, result.side_effects) for result in self.results if result.side_effects]
        shown = [name for name in _SIDE_EFFECTS if all(getattr(effects, name) for _, effects in found)]
        rows = [
            [name, f"{effects.length:.0f}", *(f"{getattr(effects, share).value:.2f}" for share in shown)]
            for name, effects in found
        ]
        return ["Side effects", "Tokens in a long reply", *map(_SIDE_EFFECTS.__getitem__, shown)], rows

    def tables(self) -> list[Table]:
        return [table for table in (self.table(), self.side_effect_table()) if table[1]]

    def sample_table(self, count: int = _CARD_SAMPLES) -> list[tuple[str, str, str]]:
        """`(prompt, unsteered output, steered output)` for the first prompts, at the strength nearest to 1."""
        swept = [result for result in self.results if result.strength]
        if not swept:
            return []
        steered = min(swept, key=lambda result: abs((result.strength or 0) - 1))
        both = zip(self.results[0].samples[:count], steered.samples, strict=False)
        return [(plain.prompt, plain.text, other.text) for plain, other in both]

    def method(self) -> str:
        """A few sentences on how the figures were measured."""
        decoding = (
            f"sampled at temperature {self.temperature:g} with seed {self.seed}" if self.temperature else "greedy"
        )
        sentences = [f"{self.prompts} prompts and up to {self.max_new_tokens} new tokens, {decoding}."]
        if self.judge:
            sentences.append(
                f"A clean success has the attribute, judged by {self.judge}, and passes every other check."
            )
        if self.pairs:
            sentences.append(f"Preference and gain are on {self.pairs} held-out pairs.")
        if all(result.name != "random vector" for result in self.results):
            sentences.append("No random vector changes the model as much as the adapter, so that baseline is missing.")
        if self.results[0].side_effects:
            sentences.append("Side effects are on 4 to 6 built-in requests of each kind, with greedy decoding.")
        if self.judge or self.pairs:
            sentences.append("Brackets hold 95% intervals.")
        return " ".join(sentences)

    def headline(self) -> dict[str, float]:
        """The main figures at strength 1, for a model card's metadata. It is empty if that was not measured."""
        result = next((result for result in self.results if result.strength == 1), None)
        if result is None:
            return {}
        shares = {
            "clean_success": result.clean,
            "keeps_answer": result.keeps_answer,
            "target_preferred": result.preferred,
        }
        return {name: share.value for name, share in shares.items() if share} | {"perplexity": result.perplexity}

    def for_card(self, *, samples: bool) -> Self:
        """A copy that keeps four samples for each result, or none."""

        def trimmed(result: Result) -> Result:
            effects = result.side_effects and result.side_effects.having(samples=())
            kept = result.samples[:_CARD_SAMPLES] if samples else ()
            return result.having(samples=kept, side_effects=effects)

        return self.having(results=tuple(map(trimmed, self.results)))


def draw(results: Sequence[Mapping[str, Any]], file: Picture) -> None:
    """One panel a figure: the sweep as a line with its intervals, and each baseline as a level."""
    shown = [name for name in _TITLES if all(result[name] is not None for result in results)]
    figure, every = panels(len(shown))
    swept = sorted((result for result in results if result["strength"] is not None), key=lambda r: r["strength"])
    strengths = [result["strength"] for result in swept]
    for axes, name in zip(every, shown, strict=True):
        axes.plot(strengths, [_value(result[name]) for result in swept], marker="o", label="steered")
        if isinstance(results[0][name], dict):
            bounds = ([result[name][bound] for result in swept] for bound in ("low", "high"))
            axes.fill_between(strengths, *bounds, alpha=0.2, linewidth=0)
        for index, result in enumerate((result for result in results if result["strength"] is None), start=1):
            label = as_label(result["name"])
            axes.axhline(_value(result[name]), color=f"C{index}", linestyle="--", linewidth=1.2, label=label)
        axes.set(title=_TITLES[name], xlabel="Strength", **({"ylim": (-0.03, 1.03)} if name == "clean" else {}))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(file, dpi=90)


def _value(cell: Any) -> Any:
    return cell["value"] if isinstance(cell, dict) else cell
