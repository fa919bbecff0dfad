"""The tables that name every rule, method and kind of probe. The config, the loaders and the commands all read them.

An entry is a class, or a `"module:Class"` to import when it is first used, so that `hf-icv --help` can list the names
without importing torch.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    from hf_icv.fit.method import Method
    from hf_icv.interventions.base import Intervention
    from hf_icv.probes.base import BaseProbe
    from hf_icv.probes.truth.method import TruthMethod


Entry = TypeVar("Entry")


class Table(dict[str, Any], Generic[Entry]):
    """Classes by name."""

    def find(self, name: Any, setting: str) -> type[Entry]:
        """The class of that name. An unknown name is refused as a wrong value of `setting`."""
        if not isinstance(name, str) or name not in self:
            raise ValueError(f"{setting} must be one of {tuple(self)}, not {name!r}.")
        if isinstance(self[name], str):
            self[name] = resolve_name(self[name])
        found: type[Entry] = self[name]
        return found


# Where adapters meet at one block, their rules act in this order.
RULES: "Table[Intervention]" = Table(
    remove="hf_icv.interventions.projections:Remove",
    cap="hf_icv.interventions.projections:Cap",
    add="hf_icv.interventions.shifts:Add",
    **{"low-rank": "hf_icv.interventions.low_rank:LowRank"},
    norm="hf_icv.interventions.shifts:KeepNorm",
    mlp="hf_icv.interventions.shifts:TurnMlp",
)

METHODS: "Table[Method]" = Table(
    pca="hf_icv.fit.methods.pca:Pca",
    mean="hf_icv.fit.methods.mean:Mean",
    preference="hf_icv.fit.methods.preference:Preference",
    choices="hf_icv.fit.methods.choices:Choices",
    practice="hf_icv.fit.methods.practice.method:Practice",
)

# By the `kind` in a saved probe's config.json.
PROBES: "Table[BaseProbe[Any]]" = Table(
    probe="hf_icv.probes.truth.probe:Probe",
    concept="hf_icv.probes.concept.probe:ConceptProbe",
    answer="hf_icv.probes.answer.probe:AnswerProbe",
)

TRUTH_METHODS: "Table[TruthMethod]" = Table(
    direct="hf_icv.probes.truth.direct:Direct",
    vincs="hf_icv.probes.truth.contrast:Vincs",
    crc="hf_icv.probes.truth.contrast:Crc",
    mean_diff="hf_icv.probes.truth.contrast:MeanDifference",
    ccs="hf_icv.probes.truth.contrast:Ccs",
    logistic="hf_icv.probes.truth.contrast:Logistic",
)
