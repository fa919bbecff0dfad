"""Measure what an adapter does."""
