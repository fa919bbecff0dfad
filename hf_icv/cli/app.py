"""The commands, under the name that `python -m hf_icv` and earlier installs start them by."""

from hf_icv_cli.app import app, main

__all__ = ["app", "main"]
