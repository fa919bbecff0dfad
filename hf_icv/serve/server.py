"""Put the API and the playground together, and run them until a signal comes."""

import asyncio
import logging
import secrets
import signal
import socket
import tempfile
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware

from hf_icv.serve.api import make_api
from hf_icv.serve.catalog import Catalog
from hf_icv.serve.engine import Engine
from hf_icv.serve.guard import Access, CheckAccess, RequireKey, WholeBody
from hf_icv.serve.playground.page import make_playground

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 0.5  # for the last events of the last reply
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # browsers refuse to open these
_KEY_NOTICE = """Other machines can reach this server, so it has made a key for this run:

    HF_ICV_API_KEY=%s

A browser asks for it as the password, with any name. The API takes it as OpenAI's api_key, or as here:

    curl -H "Authorization: Bearer %s" %s/v1/models

To keep one key from run to run, give --api-key or set HF_ICV_API_KEY."""


class _Server(uvicorn.Server):
    """An open page keeps a connection for ever, so the server waits for the replies, and then hangs up."""

    def __init__(self, app: FastAPI, engine: Engine) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=10))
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


def make_app(
    catalog: Catalog, engine: Engine, scratch: Path, access: Access, *, api_key: str | None, fitting: bool
) -> FastAPI:
    playground = make_playground(catalog, engine, scratch, fitting=fitting, needs_key=api_key is not None)
    app = FastAPI(openapi_url=None, lifespan=playground.router.lifespan_context)

    @app.get("/health")
    async def health() -> dict[str, object]:
        return {"status": "ok", "batching": engine.batching, "replies": engine.running}

    app.mount("/v1", make_api(catalog, engine))
    app.mount("/", playground)
    app.add_middleware(WholeBody)
    if api_key is not None:
        app.add_middleware(RequireKey, api_key)
    # The last added is the first asked. A preflight carries no key, and must be refused before Gradio would grant it.
    app.add_middleware(
        CORSMiddleware,
        allow_origins=access.origins,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),
        allow_private_network=True,
    )
    app.add_middleware(CheckAccess, access)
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
    api_key: str | None,
    fitting: bool | None,
    max_requests: int,
    batching: bool,
) -> None:
    """If other machines can reach it, it always has a key, and by default visitors may not fit adapters."""
    made_key = secrets.token_hex(24) if access.exposed and api_key is None else None
    fitting = not access.exposed if fitting is None else fitting
    engine = Engine(catalog, max_requests=max_requests, batching=batching)
    # uvicorn raises the signal again when it has stopped, which would skip the cleaning up.
    signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        with tempfile.TemporaryDirectory(prefix="hf-icv-") as scratch:
            app = make_app(
                catalog, engine, Path(scratch).resolve(), access, api_key=api_key or made_key, fitting=fitting
            )
            url = _url(listener)
            if made_key is not None:
                log.info(_KEY_NOTICE, made_key, made_key, url)
            log.info("The playground is at %s, and the OpenAI API at %s/v1", url, url)
            _Server(app, engine).run([listener])
    finally:
        engine.close()


def _url(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    address = _LOOPBACK_FOR.get(address, address)
    return f"http://{f'[{address}]' if ':' in address else address}:{port}"
