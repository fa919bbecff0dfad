"""Import a library that only an extra installs."""

import importlib
from typing import Any


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'{purpose} needs {module.partition(".")[0]}. In your clone of hf_icv, run: pip install ".[{extra}]"'
        ) from error
