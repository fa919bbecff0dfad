"""Probes, each kind of which is named in `hf_icv.registry.PROBES`."""
