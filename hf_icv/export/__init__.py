"""Adapters in the formats of other runtimes."""
