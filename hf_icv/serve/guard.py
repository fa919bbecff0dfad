"""What a request must pass to reach a route: the checks of its host, its site and its key, and the limit on size."""

import asyncio
import base64
import ipaddress
import json
import re
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hf_icv.serve.errors import Refusal

MAX_BODY_BYTES = 2**20

_CHALLENGE = {401: {"WWW-Authenticate": 'Basic realm="The password is the API key", charset="UTF-8"'}}
_SIGN_IN = (
    "This playground needs a key. Reload the page, and enter the key as the password, with any name. "
    "Whoever started the server has it."
)
_AUTHORITY = re.compile(r"([\w.-]+|\[[0-9a-f:.]+\])(?::(\d{1,5}))?", re.ASCII)
_URL = re.compile(r"([a-z][a-z0-9+.-]*)://([^/?#]*).*")
_DEFAULT_PORTS = {"http": 80, "https": 443}
_PROXY_HEADER = re.compile(r"forwarded|x-forwarded-.+|x-real-ip|via")
_FORWARDED_FOR = re.compile(r'\bfor="?([^";,]*)', re.IGNORECASE)


class Host(NamedTuple):
    name: str
    port: int | None

    @classmethod
    def read(cls, text: str) -> Self | None:
        found = _AUTHORITY.fullmatch(text.strip().lower())
        return cls(found[1], int(found[2]) if found[2] else None) if found else None

    @property
    def is_local(self) -> bool:
        """Whether it means this machine, whatever a name server says."""
        try:
            address = ipaddress.ip_address(self.name.strip("[]"))
        except ValueError:
            return self.name.removesuffix(".").rpartition(".")[2] == "localhost"
        return address.is_loopback

    def origin(self, scheme: str) -> str:
        """As a browser spells it."""
        return f"{scheme}://{self.name}{'' if self.port in (None, _DEFAULT_PORTS.get(scheme)) else f':{self.port}'}"


@dataclass(frozen=True)
class Access:
    """Who may use the server, and for what."""

    on_loopback: bool
    proxies: tuple[Host, ...]
    origins: tuple[str, ...]
    """Of the other sites' pages that may call the API."""
    key: str | None
    fitting: bool = False
    """Whether visitors may make adapters."""
    made_key: bool = False

    @classmethod
    def of(
        cls, address: str, hosts: Iterable[str], origins: Iterable[str], key: str | None, fitting: bool | None
    ) -> Self:
        """From the address and the flags. If other machines can reach it, it has a key, and by default no fitting."""
        access = cls(ipaddress.ip_address(address).is_loopback, (*map(_proxy, hosts),), (*map(_origin, origins),), key)
        if access.exposed and key is None:
            access = replace(access, key=secrets.token_hex(24), made_key=True)
        return replace(access, fitting=not access.exposed if fitting is None else fitting)

    @property
    def exposed(self) -> bool:
        """Whether other machines can reach it."""
        return not self.on_loopback or not all(proxy.is_local for proxy in self.proxies)

    def check_key(self, scope: Scope) -> None:
        """It comes as a bearer token, or as the password of any name, which a browser asks for."""
        if self.key is None or scope["path"] == "/health":
            return
        given = _key_in(Headers(scope=scope))
        if not (given and secrets.compare_digest(given, self.key.encode())):
            message = "The API key is missing or wrong. It is the server's --api-key, or else the one that it printed."
            raise Refusal(message, code="invalid_api_key", status=401)

    def check_site(self, scope: Scope) -> None:
        """Starlette's TrustedHostMiddleware sees no proxy's headers, and its CORSMiddleware lets a plain POST pass."""
        headers = Headers(scope=scope)
        hosts = [*headers.getlist("host"), *_listed(headers, "x-forwarded-host")]
        if self.on_loopback:  # Elsewhere its names are not known, and a page that rebinds one lacks the key.
            for host in hosts:
                self._check_host(host)
        if not self.exposed:
            self._check_not_forwarded(scope, headers)
        if "origin" in headers:
            self._check_origin(scope, headers, hosts)
        elif headers.get("sec-fetch-site") in ("cross-site", "same-site") and not _is_followed_link(scope, headers):
            raise Refusal(
                "A page of another site tried to frame this server or to load a part of it. Open the playground in a "
                "tab of its own. A page that is named with --allow-origin URL may call the API with fetch.",
                code="origin_not_allowed",
                status=403,
            )

    def _check_host(self, given: str) -> None:
        """Another site can point its own name at 127.0.0.1, and a browser then takes this server for a part of it."""
        host, known = Host.read(given), {"0.0.0.0", *(proxy.name for proxy in self.proxies)}
        if host is None or not (host.is_local or host.name in known):
            raise Refusal(
                f"The request is for the host {given!r}, which is not a name of this server. If that is your proxy, "
                f"start the server with --allow-host {host.name if host else 'NAME'}.",
                code="host_not_allowed",
                status=403,
            )

    def _check_not_forwarded(self, scope: Scope, headers: Headers) -> None:
        """A proxy may replace Host with 127.0.0.1, so that its visitors seem to be on this machine."""
        if self.proxies:  # each has a local name, but may listen more widely
            sign = next((f"it is forwarded for {client}" for client in _clients(headers) if _is_remote(client)), None)
        elif scope["http_version"] == "1.0" and headers.get("connection") == "close":
            sign = "it is in HTTP/1.0 with Connection: close, as nginx sends it"
        else:
            sign = next((f"it has the header {name}" for name in headers if _PROXY_HEADER.fullmatch(name)), None)
        if sign is not None:
            raise Refusal(
                f"The request seems to come through a proxy, since {sign}, but this server is for its own machine "
                "alone. Start it with --allow-host NAME, where NAME is the name under which visitors reach the proxy.",
                code="host_not_allowed",
                status=403,
            )

    def _check_origin(self, scope: Scope, headers: Headers, hosts: list[str]) -> None:
        """The key is no defence here, since a browser that was given it sends it for any page."""
        origin, behind_tls = headers["origin"], _listed(headers, "x-forwarded-proto")[:1] == ["https"]
        schemes = ["https"] if behind_tls else ["http", "https"]  # a proxy need not say that it has TLS
        own = [*filter(None, map(Host.read, hosts)), *self.proxies]
        if origin in (host.origin(scheme) for host in own for scheme in schemes):
            return
        if origin in self.origins and scope["path"].startswith("/v1/"):
            return
        advice = (
            f"To let it call the API under /v1, start the server with --allow-origin {origin}. If it is this server's "
            f"own playground behind a proxy, give --allow-host {url[2]}."
            if (url := _URL.fullmatch(origin))
            else "A file or a sandboxed frame cannot be told from any other. Serve it, and give --allow-origin URL."
        )
        message = f"The request comes from a page at {origin!r}, which may not use {scope['path']}. {advice}"
        raise Refusal(message, code="origin_not_allowed", status=403)


def _proxy(given: str) -> Host:
    if (host := Host.read(given)) is None:
        raise ValueError(
            f"--allow-host is {given!r}, which is not a host's name. Give the name in full, with no scheme, path or "
            "wildcard, as in demo.example.org or demo.example.org:8443."
        )
    return host


def _origin(given: str) -> str:
    """A browser tells which site a page is on, and not its path."""
    if (url := _URL.fullmatch(given.strip().lower())) is None or (host := Host.read(url[2])) is None:
        raise ValueError(
            f"--allow-origin is {given!r}, which is not the address of one site. Give each in full, with its scheme "
            "and no wildcard, as in https://app.example.org or http://localhost:5173."
        )
    return host.origin(url[1])


def _key_in(headers: Headers) -> bytes:
    scheme, _, credentials = headers.get("authorization", "").encode("latin-1").partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2].strip()
    return credentials.strip() if scheme.lower() == b"bearer" else b""


def _listed(headers: Headers, name: str) -> list[str]:
    return [item.strip() for value in headers.getlist(name) for item in value.split(",")]


def _clients(headers: Headers) -> list[str]:
    """Those for whom proxies say that they ask."""
    standard = _FORWARDED_FOR.findall(",".join(headers.getlist("forwarded")))
    return [*standard, *_listed(headers, "x-forwarded-for"), *_listed(headers, "x-real-ip")]


def _is_remote(client: str) -> bool:
    host = Host.read(client) or Host.read(f"[{client}]")
    return host is None or not host.is_local


def _is_followed_link(scope: Scope, headers: Headers) -> bool:
    return scope["method"] == "GET" and headers.get("sec-fetch-dest") == "document"


def refuse(refusal: Refusal) -> Response:
    return Response(json.dumps(refusal.body()), refusal.status, _CHALLENGE.get(refusal.status), "application/json")


@dataclass
class Check:
    """Middleware that lets a request through unless `check` raises a `Refusal`."""

    app: ASGIApp
    check: Callable[[Scope], None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] != "lifespan":
                self.check(scope)
        except Refusal as refusal:
            if refusal.status == 401 and "text/html" in Headers(scope=scope).get("accept", ""):
                # What a browser shows to someone who cancels the sign-in.
                return await PlainTextResponse(_SIGN_IN, 401, _CHALLENGE[401])(scope, receive, send)
            return await refuse(refusal)(scope, receive, send)
        return await self.app(scope, receive, send)


@dataclass
class WholeBody:
    """Middleware that reads the body into the scope, up to the limit. A call of the API ends when its client leaves."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        try:
            # Around the reading alone. Around the app, it would replace our error with plain text.
            await RequestBodyLimitMiddleware(_read_body, MAX_BODY_BYTES)(scope, receive, send)
        except ClientDisconnect:
            return None
        except Refusal as refusal:
            return await refuse(refusal)(scope, receive, send)

        unread: list[Message] = [{"type": "http.request", "body": scope["body"]}]
        left = asyncio.ensure_future(receive())

        async def replay() -> Message:
            return unread.pop() if unread else await asyncio.shield(left)

        answering = asyncio.ensure_future(self.app(scope, replay, send))
        if scope["path"].startswith("/v1/"):
            left.add_done_callback(lambda _: answering.cancel())
        try:
            await asyncio.wait([answering])
        finally:
            left.cancel()
            answering.cancel()
        return None if answering.cancelled() else answering.result()


async def _read_body(scope: Scope, receive: Receive, send: Send) -> None:
    try:
        scope["body"] = await Request(scope, receive).body()
    except HTTPException:
        message = f"The request is over the limit of {MAX_BODY_BYTES:,} bytes."
        raise Refusal(message, code="too_large", status=413) from None
