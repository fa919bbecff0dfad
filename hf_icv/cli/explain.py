"""`hf-icv explain`"""

from typing import Annotated

from typer import Option

from hf_icv import cli
from hf_icv.cli import options as o
from hf_icv.cli.findings import Destination


def explain(
    adapter: o.Adapter,
    *,
    beside: Annotated[
        list[str] | None, Option(metavar="ID", help="Another adapter, for the cosine with it. Repeat it for several.")
    ] = None,
    prompts: Annotated[
        str | None, Option(metavar="FILE", help="Prompts, one a line. A neutral set by default.")
    ] = None,
    to: Destination,
    base: o.StoredBase,
    batch_size: o.BatchSize = None,
) -> None:
    """Show the tokens that an adapter promotes and suppresses, and each block's part in its effect.

    Example: hf-icv explain cheerful --plot cheerful.png
    """
    to.check(adapter, base)
    texts = None if prompts is None else o.Reader().texts(prompts, "prompt")
    steered, tokenizer = cli.lib.load_adapter(adapter, **base._asdict())
    ids = {f"other{number}": other for number, other in enumerate(beside or ())}
    for name, other in ids.items():
        steered.load_adapter(other, name, allow_other_model=base.allow_other_model)
    found = steered.explain(tokenizer, texts, batch_size=batch_size)
    found = found.having(cosines={ids[name]: cosine for name, cosine in found.cosines.items()})
    steered.delete_adapter(list(ids))
    to.deliver(found, steered, adapter)
