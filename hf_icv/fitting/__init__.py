"""Fit in-context vectors from demonstrations."""
