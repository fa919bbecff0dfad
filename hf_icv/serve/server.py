"""Put the API, the playground and their guards together, and run them until a signal comes."""

import asyncio
import logging
import signal
import socket
import tempfile
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware

from hf_icv.serve.api import make_api
from hf_icv.serve.catalog import Catalog
from hf_icv.serve.engine import Engine
from hf_icv.serve.errors import Refusal
from hf_icv.serve.guard import Access, Check, WholeBody, refuse

log = logging.getLogger(__name__)

_NO_PLAYGROUND = 'The playground needs gradio. In your clone of hf_icv, run: pip install ".[serve]"'
_FLUSH_SECONDS = 0.5  # for the last events of the last reply
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # browsers refuse to open these
# Gradio's scripts need to be inline and evaluated. What matters is that the browser asks no other host for anything,
# and that no other site frames the page to lure a visitor's clicks.
_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'self'"
_KEY_NOTICE = """Other machines can reach this server, so it has made a key for this run:

    HF_ICV_API_KEY=%s

A browser asks for it as the password, with any name. The API takes it as OpenAI's api_key, or as here:

    curl -H "Authorization: Bearer %s" %s/v1/models

To keep one key from run to run, give --api-key or set HF_ICV_API_KEY."""


class _Server(uvicorn.Server):
    """An open page keeps a connection for ever, so the server waits for the replies, and then hangs up."""

    def __init__(self, app: FastAPI, engine: Engine) -> None:
        headers = [("content-security-policy", _POLICY)]
        config = uvicorn.Config(app, log_level="warning", ws="none", headers=headers, timeout_graceful_shutdown=10)
        super().__init__(config)
        self._engine = engine

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("Stopping once %d replies have ended. Ctrl-C stops at once.", self._engine.running)
        for server in self.servers:
            server.close()
        await self._engine.drain(lambda: self.force_exit)
        await asyncio.sleep(_FLUSH_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.close()
        self.force_exit = False  # what is left ends at once, and should end in order
        await super().shutdown(sockets)


def make_app(catalog: Catalog, engine: Engine, access: Access, playground: FastAPI | None = None) -> FastAPI:
    app = FastAPI(openapi_url=None, lifespan=None if playground is None else playground.router.lifespan_context)

    @app.get("/health")
    async def health() -> dict[str, object]:
        return {"status": "ok", "batching": engine.batching, "replies": engine.running}

    app.mount("/v1", make_api(catalog, engine))
    app.mount("/", playground or refuse(Refusal(f"The API is under /v1. {_NO_PLAYGROUND}", status=404)))
    app.add_middleware(WholeBody)
    app.add_middleware(Check, access.check_key)
    # The last added is the first asked. A preflight carries no key, and must be refused before Gradio would grant it.
    app.add_middleware(
        CORSMiddleware,
        allow_origins=access.origins,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),
        allow_private_network=True,
    )
    app.add_middleware(Check, access.check_site)
    return app


def listen(host: str, port: int) -> socket.socket:
    """Before the model is loaded, so that a port in use costs no wait."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        raise OSError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # or each response waits 40 ms for its last part
    return listener


def serve(
    catalog: Catalog,
    listener: socket.socket,
    access: Access,
    *,
    max_requests: int,
    batching: bool,
    cache_tokens: int | None = None,
    adapter_dir: Path | None = None,
) -> None:
    engine = Engine(catalog, max_requests=max_requests, batching=batching, cache_tokens=cache_tokens)
    url = url_of(*listener.getsockname()[:2])
    # uvicorn raises the signal again when it has stopped, which would skip the cleaning up.
    signal.signal(signal.SIGTERM, lambda *_: None)
    with closing(engine), tempfile.TemporaryDirectory(prefix="hf-icv-") as scratch:
        if find_spec("gradio"):
            from hf_icv.serve.playground.page import make_playground

            playground = make_playground(catalog, engine, access, Path(scratch).resolve(), adapter_dir)
            ready = f"The playground is at {url}, and the OpenAI API at {url}/v1"
        else:
            playground, ready = None, f"The OpenAI API is at {url}/v1\n{_NO_PLAYGROUND}"
        if access.made_key:
            log.info(_KEY_NOTICE, access.key, access.key, url)
        log.info(ready)
        _Server(make_app(catalog, engine, access, playground), engine).run([listener])


def url_of(address: str, port: int) -> str:
    """Where a browser on this machine finds a server that listens at `address`."""
    address = _LOOPBACK_FOR.get(address, address)
    return f"http://{f'[{address}]' if ':' in address else address}:{port}"
