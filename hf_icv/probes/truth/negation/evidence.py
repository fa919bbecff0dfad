"""`Evidence`: the signs, with no labels, that a direction is truth."""

import math

from hf_icv.records import Count, Name, Record

# Blocks that hold truth reach 0.8 in both figures, or about 0.4 on statements of many forms.
_CONSISTENT, _AGREEING = 0.25, 0.4
_SIGNIFICANT = 3.5  # standard errors, which allows for the choice among blocks
_BEYOND_WORDING = 0.15
_LEAST_CONSISTENCY = 0.05  # so that labels can still rank the blocks of a model that ignores "not"


class Evidence(Record):
    """Two correlations, over pairs that were each scored by a fit without them."""

    consistency: float
    """Between a statement's score and the opposite of its negation's."""
    agreement: float
    """Between a pair's difference in score and that in the model's own answers, or its label if there are enough."""

    @property
    def merit(self) -> float:
        """What blocks are ranked by. Consistency counts twice, since the last blocks agree with the answers anyway."""
        return max(self.consistency, _LEAST_CONSISTENCY) ** 2 * self.agreement

    def doubt(self, wording: "Evidence", pairs: int) -> str | None:
        """Why it is too weak, if it is. `wording` is that of a block that is too early to know any fact."""
        if self.consistency < _CONSISTENT:
            return f"statements and their negations do not get opposite scores (consistency {self.consistency:.2f})"
        if self.agreement < max(_AGREEING, math.tanh(_SIGNIFICANT / math.sqrt(max(pairs - 3, 1)))):
            return f"the scores agree too little with the model's own answers (agreement {self.agreement:.2f})"
        if self.consistency * self.agreement < max(wording.consistency, 0) * wording.agreement + _BEYOND_WORDING:
            return "the first blocks do as well, so the scores follow the wording and not the facts"
        return None


class Negations(Record):
    """What a probe that contrasts negations was fitted on, and the evidence at its block."""

    teacher: Name | None
    """Who wrote any that the user did not."""
    paraphrased: Count
    left_out: Count
    """Statements that had no usable negation."""
    groups: Count
    evidence: Evidence

    def __str__(self) -> str:
        return (
            f"The statements fell into {self.groups} groups. {self.paraphrased} had a paraphrase, and {self.left_out} "
            f"were left out for want of a negation.\nConsistency is {self.evidence.consistency:.2f}, and agreement "
            f"{self.evidence.agreement:.2f}."
        )
