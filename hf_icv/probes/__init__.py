"""Fit, score and share truth probes."""
