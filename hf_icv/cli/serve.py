"""`hf-icv serve`"""

import logging
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from hf_icv.cli import options as o
from hf_icv.extras import require
from hf_icv.text.highlight import plain


def serve(
    ids: Annotated[
        list[str] | None, Argument(metavar="[NAME=]ID...", help="Adapters and probes of one base: folders or Hub ids.")
    ] = None,
    *,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None,
        Option(
            envvar="HF_ICV_API_KEY",
            help="Every route but /health then needs it. Beyond loopback or behind a proxy, one is made by default.",
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="The name under which a proxy offers it. May be repeated.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="A site whose pages may call the API. May be repeated.")
    ] = None,
    fitting: Annotated[
        bool | None,
        Option(
            "--fitting/--no-fitting", help="Let visitors make adapters. By default, only on loopback with no proxy."
        ),
    ] = None,
    adapter_dir: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            file_okay=False,
            writable=True,
            resolve_path=True,
            help="Keep the adapters that visitors make here, so that each finds their own after a restart.",
        ),
    ] = None,
    stop_on: Annotated[
        list[str] | None,
        Option(metavar="PROBE", help="End every reply in which this concept probe fires. May be repeated."),
    ] = None,
    max_tokens: Annotated[
        int | None, Option(min=2, help="The most for a prompt and its reply. By default 4096, or the model's context.")
    ] = None,
    max_requests: Annotated[int, Option(min=1, help="The most replies that run or wait at once.")] = 64,
    cache_tokens: Annotated[
        int | None, Option(min=1, help="The tokens that the batch's cache holds. By default, the free memory decides.")
    ] = None,
    batching: Annotated[bool, Option("--batching/--no-batching", help="Write replies together, or in turn.")] = True,
    model: o.OtherModel = None,
    allow_other_model: o.AllowOtherModel = False,
    device: o.Device = "auto",
    dtype: o.Dtype = "auto",
) -> None:
    """Serve adapters through OpenAI's API, with a playground in the browser.

    Example: hf-icv serve model_cards/pirate model_cards/brevity --port 8000
    """
    if api_key is not None and not api_key.strip():
        raise BadParameter("--api-key is empty. Give a key, or leave the option out.")
    for module in ("fastapi", "uvicorn"):
        require(module, "serve", "Serving")

    from hf_icv.serve import catalog, guard, server

    log = logging.getLogger("hf_icv.serve")
    log.handlers, log.propagate = [_Terminal()], False
    log.setLevel(logging.INFO)
    with server.listen(host, port) as listener:
        access = guard.Access.of(listener.getsockname()[0], allow_host or [], allow_origin or [], api_key, fitting)
        if adapter_dir is not None:
            if not access.fitting:
                raise BadParameter("--adapter-dir keeps the adapters that visitors make, so it needs --fitting here.")
            adapter_dir.mkdir(parents=True, exist_ok=True)
        served = catalog.Catalog.load(
            ids or [], model, device, dtype, max_tokens, allow_other_model=allow_other_model, stop_on=stop_on or []
        )
        server.serve(
            served,
            listener,
            access,
            max_requests=max_requests,
            batching=batching,
            cache_tokens=cache_tokens,
            adapter_dir=adapter_dir,
        )


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        heading = "Warning: " if record.levelno >= logging.WARNING else ""
        print(heading + plain(self.format(record)).plain, file=sys.stderr)
