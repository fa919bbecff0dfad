"""Load a saved adapter, its base and its tokenizer onto a device."""

from hf_icv.adapter.model import SteeredModelForCausalLM
from hf_icv.adapter.storage import read_adapter
from hf_icv.hub.fetch import Source
from hf_icv.hub.loading import load_base
from hf_icv.models.chat import with_template_kwargs
from hf_icv.models.core import Tokenizer


def load_adapter(
    name: str, revision: str | None, model: str | None, device: str, dtype: str
) -> tuple[SteeredModelForCausalLM, Tokenizer]:
    """`model` names another base than the stored one."""
    source = Source(name, revision=revision)
    config, vector = read_adapter(source)
    base, tokenizer = load_base(config.base(), source, model, device, dtype)
    return SteeredModelForCausalLM(base, config, vector), with_template_kwargs(tokenizer, config.chat_template_kwargs)
