"""The `hf-icv` command. Each command checks its arguments, calls the library and prints.

Help and usage errors must not wait for torch. So the commands reach whatever imports it as `cli.lib.NAME`, and the
modules in `__init__.pyi` are loaded when they are first used.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
