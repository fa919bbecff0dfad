"""The `hf-icv` command.

It stands outside `hf_icv`, whose import takes seconds, so that help and usage errors come at once. Each command imports
the library only when it gets to work.
"""
