"""`FitWarning`, the one kind of warning that the library gives."""

import inspect
import warnings
from itertools import takewhile


class FitWarning(UserWarning):
    """A fit did what was asked, and its own checks found the result weak."""


def warn_of_quality(message: str) -> None:
    """The warning names the user's line, however deep in the library it was raised."""
    ours = takewhile(lambda call: call.frame.f_globals.get("__name__", "").startswith("hf_icv"), inspect.stack(0))
    warnings.warn(message, FitWarning, stacklevel=1 + sum(1 for _ in ours))
