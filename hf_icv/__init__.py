"""Steer and read Hugging Face language models through their activations.

Importing this package lets transformers' Auto classes and `pipeline` load its adapters. It imports nothing heavy
itself: each name in `__init__.pyi` is loaded when it is first used.
"""

import lazy_loader

from hf_icv import auto_loading

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

auto_loading.install()
