"""Give every transformers pipeline a steered model's options, and its adapters' template variables.

Most pipelines hand the keywords that they do not know to the tokenizer, which ignores them, and transformers has no
hook for a model's own. So two methods of `Pipeline` are wrapped. With any other model, they do what they did.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import transformers
from wrapt import ObjectProxy, wrap_function_wrapper

from hf_icv.model.calls import refuse_misspelt
from hf_icv.model.wrapper import SteeredBase
from hf_icv.tokens.chat import with_template_kwargs

_OPTIONS = ("steering_strength", "adapter_names")


def extend_pipelines(module: Any) -> None:
    wrap_function_wrapper(module.Pipeline, "__init__", _init)
    wrap_function_wrapper(module.Pipeline, "__call__", _call)


class _WithOptions(ObjectProxy):  # type: ignore[type-arg]
    """A steered model whose every call gets the same options."""

    def __init__(self, model: SteeredBase, options: Mapping[str, Any]) -> None:
        super().__init__(model)
        self._self_options = options

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **{**self._self_options, **kwargs})

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__.generate(*args, **{**self._self_options, **kwargs})


def _init(wrapped: Callable[..., None], pipe: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    model = args[0] if args else kwargs.get("model")
    if not isinstance(model, SteeredBase):
        return wrapped(*args, **kwargs)
    pipe._steering_options = _take_options(kwargs)
    wrapped(*args, **kwargs)
    configs = [model.steering_config[name] for name in model.active_adapters]
    for config in configs if pipe.processor or pipe.tokenizer else ():
        config.check_variables(pipe.processor or pipe.tokenizer)
    saved = [config.chat_template_kwargs for config in configs]
    for name in ("tokenizer", "processor"):
        if hasattr(given := getattr(pipe, name), "apply_chat_template"):
            own = getattr(given.apply_chat_template, "keywords", None)
            setattr(pipe, name, with_template_kwargs(given, *saved, own))
    return None


def _call(wrapped: Any, pipe: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not hasattr(pipe, "_steering_options") or not (options := pipe._steering_options | _take_options(kwargs)):
        return wrapped(*args, **kwargs)
    _check_one_for_each(options, pipe, args[0] if args else kwargs.get("inputs"))
    bound = copy.copy(pipe)  # so that threads can share the pipeline
    bound.model = _WithOptions(pipe.model, options)
    return wrapped.__func__(bound, *args, **kwargs)


def _take_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    refuse_misspelt(kwargs, "A pipeline")
    return {name: kwargs.pop(name) for name in _OPTIONS if name in kwargs}


def _check_one_for_each(options: Mapping[str, Any], pipe: Any, inputs: Any) -> None:
    """The model sees only a batch, so a list as long as one would be used again for every batch."""
    count = len(inputs) if isinstance(inputs, list | tuple) else 1
    for name, value in options.items():
        for each in value.values() if isinstance(value, Mapping) else [value]:
            if not (isinstance(each, list | tuple) or getattr(each, "shape", None)) or len(each) == 1:
                continue
            if isinstance(pipe, transformers.pipelines.base.ChunkPipeline):
                raise ValueError(f"This pipeline makes several rows of each input, so give it one {name} for all.")
            if len(each) != count:
                raise ValueError(
                    f"{name} has {len(each)} entries for {count} inputs. Give the inputs as a list, with an entry for "
                    "each, and set batch_size to their number."
                )
