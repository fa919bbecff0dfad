"""Which names, proxies and pages of other sites are answered."""

import re
import socket
from contextlib import closing
from urllib.parse import urlsplit

import httpx
import pytest
from starlette.testclient import TestClient

from hf_icv.serve.catalog import Catalog
from hf_icv.serve.engine import Engine
from hf_icv.serve.errors import Refusal
from hf_icv.serve.guard import Access
from hf_icv.serve.playground.page import make_playground
from hf_icv.serve.server import make_app, url_of
from tests.support.tiny import make_model, make_tokenizer

pytestmark = pytest.mark.heavy  # they start a server

ONCE = '{"model": "__base__", "prompt": "Once", "max_tokens": 1}'
ROUTES = [
    ("POST", "/v1/completions"),
    ("OPTIONS", "/v1/completions"),
    ("GET", "/v1/models"),
    ("GET", "/health"),
    ("GET", "/"),
    ("GET", "/config"),
    ("OPTIONS", "/gradio_api/queue/join"),
    ("POST", "/gradio_api/queue/join"),
    ("POST", "/gradio_api/upload"),
]
PAGE, KEY = "https://app.example", {"Authorization": "Bearer sesame"}
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}


@pytest.fixture(scope="module")
def http(server):
    """To the server with no flags."""
    with httpx.Client(base_url=server.url, timeout=120) as client:
        yield client


@pytest.fixture(scope="module")
def proxied(tmp_path_factory):
    """To a server with a key, a proxy and a page that may call it."""
    catalog = Catalog.of(make_model(), make_tokenizer())
    access = Access.of("127.0.0.1", ["Demo.example"], ["https://App.example:443/chat/"], "sesame", None)
    with closing(Engine(catalog, max_requests=1, batching=False)) as engine, pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_TEMP_DIR", "")  # which the playground sets
        playground = make_playground(catalog, engine, access, tmp_path_factory.mktemp("scratch"))
        yield TestClient(make_app(catalog, engine, access, playground), "http://127.0.0.1:8000")


def complete(client, headers, body=ONCE):
    """As any page may send it, with no preflight."""
    return client.post("/v1/completions", content=body, headers={"Content-Type": "text/plain"} | headers)


@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        ({"Host": "other.example:8000"}, "--allow-host other.example"),
        ({"Host": "other.example", "Origin": "http://other.example"}, "--allow-host other.example"),
        ({"Host": "localhost.other.example"}, "--allow-host localhost.other.example"),
        ({"Host": "127.0.0.1.other.example"}, "--allow-host 127.0.0.1.other.example"),
        ({"Host": "other.example@localhost"}, "--allow-host NAME"),
        ({"Origin": "https://other.example"}, "--allow-origin https://other.example"),
        ({"Origin": "http://127.0.0.1:5173"}, "--allow-origin http://127.0.0.1:5173"),
        ({"Origin": "http://localhost"}, "--allow-origin http://localhost"),
        ({"Origin": "null"}, "--allow-origin URL"),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"}, "--allow-origin URL"),
        ({"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"}, "--allow-origin URL"),
        ({"X-Forwarded-Host": "demo.example"}, "--allow-host demo.example"),
        ({"X-Forwarded-For": "127.0.0.1"}, "--allow-host NAME"),
        ({"X-Forwarded-Proto": "https"}, "--allow-host NAME"),
        ({"X-Real-IP": "192.0.2.7"}, "--allow-host NAME"),
        ({"Forwarded": "for=192.0.2.7"}, "--allow-host NAME"),
    ],
    ids=str,
)
def test_no_route_answers_another_site_or_an_unnamed_proxy(http, headers, flag):
    for method, route in ROUTES:
        response = http.request(method, route, content=ONCE, headers=headers | PREFLIGHT)
        assert (response.status_code, route) == (403, route)
        assert flag in response.json()["error"]["message"]
        assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(("more", "status"), [("Connection: close\r\n", b"403"), ("", b"200")])
def test_an_nginx_that_adds_no_header_is_told_from_an_old_client(server, more, status):
    address = urlsplit(server.url)
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(f"GET /v1/models HTTP/1.0\r\nHost: {address.netloc}\r\n{more}\r\n".encode())
        assert connection.recv(12)[-3:] == status


@pytest.mark.parametrize("host", ["localhost:8000", "127.0.0.1:9999", "[::1]:8000", "localhost", "demo.localhost:80"])
def test_this_machine_is_answered_under_its_names_and_through_a_tunnel(http, host):
    assert complete(http, {"Host": host}).status_code == 200
    assert complete(http, {"Host": host, "Origin": f"http://{host.removesuffix(':80')}"}).status_code == 200


def test_the_page_may_be_linked_to_but_not_framed(http):
    response = http.get("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"})
    assert response.status_code == 200
    assert "frame-ancestors 'self'" in response.headers["content-security-policy"]


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "demo.example", "Origin": "https://demo.example"},
        {"Host": "demo.example:8443", "Origin": "https://demo.example:8443"},
        {"X-Forwarded-Host": "demo.example:8443", "Origin": "https://demo.example:8443"},
        {"X-Forwarded-For": "192.0.2.7", "X-Forwarded-Proto": "https", "Origin": "https://demo.example"},
        {},
    ],
    ids=str,
)
def test_a_named_proxy_is_answered_with_the_key(proxied, headers):
    assert (complete(proxied, headers).status_code, complete(proxied, headers | KEY).status_code) == (401, 200)


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example"},
        {"Host": "demo.example", "Origin": "https://other.example"},
        {"Host": "demo.example", "Origin": "https://demo.example:8443"},
        {"Host": "demo.example", "Origin": "http://demo.example", "X-Forwarded-Proto": "https"},
    ],
    ids=str,
)
def test_the_key_that_a_browser_remembers_lets_no_other_site_in(proxied, headers):
    for method, route in ROUTES:
        response = proxied.request(method, route, content=ONCE, headers=headers, auth=("me", "sesame"))
        assert (response.status_code, route) == (403, route)


def test_a_named_page_can_call_the_api_and_read_its_errors_but_not_use_the_playground(proxied):
    page = {"Origin": PAGE, "Sec-Fetch-Site": "cross-site"}
    preflight = proxied.options("/v1/completions", headers=page | PREFLIGHT)
    assert preflight.headers["access-control-allow-headers"] == PREFLIGHT["Access-Control-Request-Headers"]
    calls = complete(proxied, page | KEY), complete(proxied, page), complete(proxied, page | KEY, "x" * 2**21)
    assert [response.status_code for response in (preflight, *calls)] == [200, 200, 401, 413]
    assert {response.headers["access-control-allow-origin"] for response in (preflight, *calls)} == {PAGE}
    assert proxied.get("/config", headers=page | KEY).status_code == 403
    assert proxied.options("/gradio_api/queue/join", headers=page | PREFLIGHT).status_code == 403


def check(access, **headers):
    raw = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    access.check_site({"headers": raw, "http_version": "1.1", "method": "GET", "path": "/v1/models"})


@pytest.mark.parametrize("host", ["gpu-box:8000", "gpu-box.lab.example", "192.0.2.7:8000", "[2001:db8::7]:8000"])
def test_beyond_loopback_any_name_will_do_but_no_other_site(host):
    check(access := Access.of("0.0.0.0", [], [], None, None), host=host, origin=f"http://{host}")
    with pytest.raises(Refusal, match="--allow-origin"):
        check(access, host=host, origin="http://other.example")


def test_a_proxy_with_a_local_name_passes_on_local_visitors_alone():
    access = Access.of("127.0.0.1", ["demo.localhost"], [], None, None)
    check(access, host="demo.localhost", x_forwarded_for="::1, 127.0.0.1", forwarded='for="[::1]:4711";proto=http')
    for header in ({"x_forwarded_for": "127.0.0.1, 192.0.2.7"}, {"forwarded": "proto=http;For=192.0.2.7"}):
        with pytest.raises(Refusal, match=r"forwarded for 192\.0\.2\.7"):
            check(access, host="demo.localhost", **header)


@pytest.mark.parametrize("credentials", ["", "Bearer", "Bearer sesam", "Basic sesame", "Basic", "Token sesame"])
def test_a_wrong_or_malformed_key_is_asked_for_again(proxied, credentials):
    response = complete(proxied, {"Authorization": credentials})
    assert (response.status_code, response.headers["www-authenticate"].split()[0]) == (401, "Basic")


@pytest.mark.parametrize(
    ("address", "hosts", "flags", "key", "fitting"),
    [
        ("127.0.0.1", ["localhost"], (None, None), "", True),
        ("::1", [], (None, False), "", False),
        ("0.0.0.0", [], (None, None), r"\w{32,}", False),
        ("127.0.0.1", ["demo.example", "localhost"], (None, None), r"\w{32,}", False),
        ("0.0.0.0", [], ("sesame", True), "sesame", True),
    ],
)
def test_where_others_can_reach_it_it_has_a_key_and_does_not_fit(address, hosts, flags, key, fitting):
    access = Access.of(address, hosts, [PAGE], *flags)
    assert re.fullmatch(key, access.key or "")
    assert (access.made_key, access.fitting) == (key not in ("", "sesame"), fitting)


def test_the_address_that_is_shown_is_one_that_a_browser_opens():
    assert [url_of(address, 80) for address in ("0.0.0.0", "::")] == ["http://127.0.0.1:80", "http://[::1]:80"]
