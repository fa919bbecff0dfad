"""Measured results, as they are shown and stored."""
