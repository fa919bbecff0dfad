"""What a recipe gives, and the record of it that is saved with the adapter."""

from typing import NamedTuple

from hf_icv.records import Count, Name, Record, optional
from hf_icv.steering.settings import Settings
from hf_icv.steering.vector import SteeringVector


class Recipe(Record):
    """How the vector was fitted. It holds no demonstration and no instruction."""

    method: Name
    read: Name | None
    examples: Count
    chat: bool
    seed: int
    lessons: Count | None = optional()
    """How many practice replies it learnt from."""
    losses: tuple[float, ...] | None = optional()
    """At each step of the practice."""
    teacher: Name | None = optional()
    """Who wrote them, unless the model itself did."""
    constants: dict[str, int | float] | None = optional()


class Fitted(NamedTuple):
    """All that an adapter needs."""

    settings: Settings
    vector: SteeringVector
    kl: float
    recipe: Recipe
