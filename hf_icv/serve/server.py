"""Put the API and the playground together, and run them until a signal comes."""

import asyncio
import ipaddress
import signal
import socket
import tempfile
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from hf_icv.serve.api import make_api
from hf_icv.serve.backends import log
from hf_icv.serve.catalog import Catalog
from hf_icv.serve.engine import Engine
from hf_icv.serve.guard import RequireKey, WholeBody
from hf_icv.serve.playground.page import make_playground

_FLUSH_SECONDS = 0.5  # for the last events of the last reply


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


def make_app(catalog: Catalog, engine: Engine, scratch: Path, *, api_key: str | None, fitting: bool) -> FastAPI:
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


def is_exposed(address: str) -> bool:
    return not ipaddress.ip_address(address).is_loopback


def serve(
    catalog: Catalog,
    listener: socket.socket,
    *,
    api_key: str | None,
    fitting: bool | None,
    max_requests: int,
    batching: bool,
) -> None:
    """By default, visitors may fit adapters only if they are on this machine."""
    address, port = listener.getsockname()[:2]
    if is_exposed(address) and api_key is None:
        log.warning("Listening on %s with no --api-key: anyone who can reach this port can use the model.", address)
    fitting = not is_exposed(address) if fitting is None else fitting
    engine = Engine(catalog, max_requests=max_requests, batching=batching)
    # uvicorn raises the signal again when it has stopped, which would skip the cleaning up.
    signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        with tempfile.TemporaryDirectory(prefix="hf-icv-") as scratch:
            app = make_app(catalog, engine, Path(scratch).resolve(), api_key=api_key, fitting=fitting)
            url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
            log.info("The playground is at %s, and the OpenAI API at %s/v1", url, url)
            _Server(app, engine).run([listener])
    finally:
        engine.close()
