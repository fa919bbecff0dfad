"""A rule with matrices of its own."""

from typing import ClassVar

from hf_icv.interventions.base import Intervention


class Linear(Intervention):
    """h + λ h A B"""

    shapes: ClassVar = {"down": ("hidden", "rank"), "up": ("rank", "hidden")}

    @staticmethod
    def edit(hidden, terms):
        for weight, down, up in terms:
            hidden = hidden + weight * (hidden.float() @ down @ up)
        return hidden
