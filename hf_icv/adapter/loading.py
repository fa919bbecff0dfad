"""Load a saved adapter that generates, its base and its tokenizer onto a device."""

from hf_icv.adapter.generator import SteeredGenerator
from hf_icv.adapter.model import get_steered_model
from hf_icv.adapter.storage import read_adapter
from hf_icv.hub.fetch import Source
from hf_icv.hub.loading import load_base
from hf_icv.models.chat import with_template_kwargs
from hf_icv.models.core import Tokenizer


def load_adapter(
    name: str, revision: str | None, model: str | None, device: str, dtype: str, *, allow_other_model: bool = False
) -> tuple[SteeredGenerator, Tokenizer]:
    """`model` names another base than the stored one."""
    source = Source(name, revision=revision)
    config, vector = read_adapter(source)
    config.allow_other_model = allow_other_model
    base, tokenizer = load_base(config.base(), source, model, device, dtype)
    steered = get_steered_model(base, config, vector)
    if not isinstance(steered, SteeredGenerator):
        raise ValueError(f"The base of {name} is a {type(base).__name__}, which writes no text. Use it from Python.")
    return steered, with_template_kwargs(tokenizer, config.chat_template_kwargs)
