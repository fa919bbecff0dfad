"""Lower the sizes at which the library works in parts. Tiny models are far below them, and crossing one costs seconds.

These are the only values of the library that the tests change.
"""

from unittest import mock

from hf_icv.passes import capture, likelihood


def logits_at_once(numbers):
    """A `with` block in which a model's head makes no more logits at a time, or else those of one token."""
    return mock.patch.object(likelihood, "_LOGITS_AT_ONCE", numbers)


def no_room_for_activations():
    """A `with` block in which activations are read a few texts at a time, and kept in a file."""
    return mock.patch.multiple(capture, MEMORY_BUDGET=100, _CHUNK_BYTES=2000)
