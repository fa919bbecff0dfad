"""`Explanation`: what `explain` found."""

from typing import Annotated, ClassVar, Self

from pydantic import Field

from hf_icv.records import Count, Record, optional
from hf_icv.store.findings import Finding, Picture, Table, as_label, panels


class TokenChange(Record):
    """A `token`, with its mean probability `before` and `after` steering."""

    token: str
    before: float
    after: float

    def __str__(self) -> str:
        return f"{self.before:.2%} to {self.after:.2%}"


class BlockPart(Record):
    """What one block, `layer`, does."""

    layer: Count
    effect: float
    """How much smaller the change is without it, as a share."""
    length: float | None
    """The median length of its shift, as a share of the activation's. It is `None` for the `"mlp"` rule."""


class Explanation(Finding):
    """The result of `explain`. Print it for tables, or `plot` it."""

    field: ClassVar[str] = "explanation"

    promoted: Annotated[tuple[TokenChange, ...], Field(max_length=1000)]
    """The tokens that gain most probability, in that order."""
    suppressed: Annotated[tuple[TokenChange, ...], Field(max_length=1000)]
    blocks: Annotated[tuple[BlockPart, ...], Field(min_length=1, max_length=4096)]
    cosines: dict[str, float] = optional({})
    """With the vector of each other adapter that is loaded, by its name."""
    prompts: Count
    kl: float

    def tables(self) -> list[Table]:
        both = zip(self.promoted, self.suppressed, strict=False)
        tokens = [[repr(up.token), str(up), repr(down.token), str(down)] for up, down in both]
        blocks = [
            [str(part.layer), f"{part.effect:.1%}", "–" if part.length is None else f"{part.length:.1%}"]
            for part in self.blocks
        ]
        tables = [
            (["Promoted", "Probability", "Suppressed", "Probability"], tokens),
            (["Block", "Part in the effect", "Length of the shift"], blocks),
            (["Other adapter", "Cosine"], [[name, f"{cosine:.2f}"] for name, cosine in self.cosines.items()]),
        ]
        return [table for table in tables if table[1]]

    def method(self) -> str:
        return (
            f"At strength 1, along the base model's own continuations of {self.prompts} prompts, where the adapter's "
            f"KL is {self.kl:.2f} nats a token. A probability is the mean over those positions. A block's part is how "
            "much of the change goes when it is left out, and a length is a share of the activation's."
        )

    def plot(self, file: Picture) -> None:
        figure, (tokens, effects, lengths) = panels(3)
        changes = [*self.suppressed[:7], *self.promoted[:7][::-1]]
        gains = [100 * (each.after - each.before) for each in changes]
        labels = [as_label(ascii(each.token)) for each in changes]  # the font has few scripts
        tokens.barh(range(len(gains)), gains, tick_label=labels, color=["C0" if gain > 0 else "C1" for gain in gains])
        tokens.set(title="Change in probability", xlabel="Percentage points")
        layers = [part.layer for part in self.blocks]
        effects.bar(layers, [100 * part.effect for part in self.blocks])
        effects.set(title="Part in the effect (%)", xlabel="Block")
        lengths.bar(layers, [100 * (part.length or 0) for part in self.blocks])
        lengths.set(title="Length of the shift (%)", xlabel="Block")
        figure.savefig(file, dpi=90)

    def for_card(self, *, samples: bool) -> Self:
        return self.having(cosines={})  # other adapters are no part of this one
