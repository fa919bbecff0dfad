"""The PEFT-shaped wrappers, which run a base model with its adapters. Importing them registers them."""

from hf_icv.adapter.config import SteeringConfig
from hf_icv.model.auto import register

__all__ = ["SteeringConfig"]  # users get it from here, so that the Auto classes know any that they are given

register()
