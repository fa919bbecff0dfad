"""Tell transformers of our adapters whenever it is imported, without importing it or the rest of this package.

Another library may be halfway through its own import at that moment. So these hooks only leave stand-ins, which
import `hf_icv.model` when something is loaded. That makes the full registration.
"""

from pkgutil import resolve_name
from typing import Any

from wrapt import register_post_import_hook, wrap_function_wrapper

MODEL_TYPE = "hf_icv"
_AUTO = "transformers.models.auto"


def install() -> None:
    register_post_import_hook(_register_config, f"{_AUTO}.configuration_auto")
    register_post_import_hook(lambda module: _wrap(module.AutoTokenizer), f"{_AUTO}.tokenization_auto")
    register_post_import_hook(lambda module: _wrap(module.AutoProcessor), f"{_AUTO}.processing_auto")


class _Config:
    """Stands in for `SteeringConfig`. Every Auto class begins by asking `AutoConfig`, which calls one of these."""

    model_type = MODEL_TYPE

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return resolve_name("hf_icv.model:SteeringConfig")(*args, **kwargs)

    @staticmethod
    def from_dict(*args: Any, **kwargs: Any) -> Any:
        return resolve_name("hf_icv.model:SteeringConfig").from_dict(*args, **kwargs)


def _register_config(module: Any) -> None:
    module.AutoConfig.register(MODEL_TYPE, _Config, exist_ok=True)


def _wrap(auto_class: Any) -> None:
    def load(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return resolve_name("hf_icv.model.auto:load_tokenizer")(wrapped, args, kwargs)

    wrap_function_wrapper(auto_class, "from_pretrained", load)
