"""Load a saved probe of either kind."""

from hf_icv.hub.fetch import Source
from hf_icv.probes.concept import ConceptProbe
from hf_icv.probes.probe import Probe


def load_probe(source: Source) -> Probe | ConceptProbe:
    def read() -> Probe | ConceptProbe:
        return Probe.read(source) if source.config("probe", "concept")["kind"] == "probe" else ConceptProbe.read(source)

    return source.whole(read)
