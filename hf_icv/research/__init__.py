"""Experiments on probes: the Quirky Models benchmark, and a sweep over the VINC-S weights."""
