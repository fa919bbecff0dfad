"""Bring a `config.json` of an older format version up to the current one.

A field that is seldom used needs no new version, since it is left out at its default. Anything else that older
releases could not read does, so that they ask for an upgrade: add a function here, and fixtures of the new version.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

Migration: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]


def _add_nothing(config: dict[str, Any]) -> dict[str, Any]:
    """Version 2 only adds optional fields, such as the base's class, a description and template variables."""
    return config


def _spell_out_probe_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Version 3 stores a concept probe's threshold, and no longer chooses a block on the held-out examples."""
    if config.get("kind") == "concept":
        return config | {"threshold": 0.5}
    if config.get("kind") == "probe":
        return config | {"chosen_on_held_out": config.get("method") != "direct"}
    return config


MIGRATIONS: list[Migration] = [_add_nothing, _spell_out_probe_defaults]
"""The first takes version 1 to 2, the second 2 to 3, and so on."""

FORMAT_VERSION = 1 + len(MIGRATIONS)


def migrate(config: dict[str, Any], where: str) -> dict[str, Any]:
    """`config` in the current format. One from a newer release is refused."""
    version, newest = config.get("format_version"), 1 + len(MIGRATIONS)
    if type(version) is not int or version < 1:
        raise ValueError(f"{where} is not valid: the field 'format_version' is {version!r}, not a positive integer.")
    if version > newest:
        raise ValueError(
            f"{where} has format_version {version}, and this hf_icv reads up to {newest}. "
            "Upgrade hf_icv: pull your clone and run `pip install .` in it."
        )
    for step in MIGRATIONS[version - 1 :]:
        config = step(config)
    return config | {"format_version": newest}
