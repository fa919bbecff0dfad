"""Experiments on probes, which only the command line imports."""
