"""`FitWarning`, the one kind of warning that the library gives."""

import inspect
import warnings
from itertools import takewhile


class FitWarning(UserWarning):
    """The category of all the library's warnings. Each one says that a fit finished, but its result looks weak.

    It is a `UserWarning`. To make it an error, use `warnings.simplefilter("error", hf_icv.FitWarning)`.
    """


def warn_of_quality(message: str) -> None:
    """The warning names the user's line, however deep in the library it was raised."""
    ours = takewhile(lambda call: call.frame.f_globals.get("__name__", "").startswith("hf_icv"), inspect.stack(0))
    warnings.warn(message, FitWarning, stacklevel=1 + sum(1 for _ in ours))
