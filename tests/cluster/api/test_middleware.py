import base64
import contextlib
import http.client
import json
import socket
from collections import Counter
from unittest import mock

import pytest
from fastapi import FastAPI, Response
from fastapi.testclient import TestClient

from outrider.cluster.api.http.middleware import AuthMiddleware, add_middleware
from outrider.cluster.metrics.request_stats import RequestStats
from outrider.configs.settings import Settings

pytestmark = pytest.mark.xdist_group("api")
KEY = "open-sesame"


def test_the_key_guards_every_route_but_health(server):
    paths = server.call("/openapi.json")[1]["paths"]
    assert len(paths) > 12
    for path in [*paths, "/openapi.json", "/nowhere"]:
        for headers in ({}, {"Authorization": f"Bearer {KEY}!"}, {"Authorization": "Basic ="}):
            body = None if "get" in paths.get(path, ["get"]) else {}
            assert server.call(path, body, headers)[0] == (200 if path == "/health" else 401), path
    assert KEY not in json.dumps(server.info()) + server.log.read_text()


def test_a_browser_gives_the_key_as_a_password_for_this_site_only(server):
    basic = {"Authorization": "Basic " + base64.b64encode(f"me:{KEY}".encode()).decode()}
    assert server.call("/", None, basic)[0] == 200
    body = {"prompt": "a", "max_tokens": 1}
    assert server.call("/v1/completions", body, basic | {"Origin": server.url})[0] == 200
    assert server.call("/v1/completions", body, basic | {"Origin": "http://other.test"})[0] == 401


def test_a_body_that_is_too_large(server):
    head = f"POST /generate HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\n"
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(f"{head}Content-Length: {2**24 + 1}\r\n\r\n".encode())  # and no body
        assert connection.recv(12)[9:] == b"413"
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(f"{head}Transfer-Encoding: chunked\r\n\r\n".encode())
        connection.sendall(b"100000\r\n%b\r\n" % (b" " * 2**20) * 16 + b"1\r\n \r\n")
        assert connection.recv(12)[9:] == b"413"


@pytest.mark.parametrize(("depth", "status"), [(64, 200), (65, 400), (10**5, 400)])
def test_nesting(server, depth, status):
    nested = "[" * (depth - 1) + "]" * (depth - 1)
    brackets = json.dumps('\\"' + "[{" * 70 + "\\")
    body = f'{{"prompt": {brackets}, "max_tokens": 1, "metadata": {nested}}}'
    actual, reply = server.call("/v1/completions", body.encode())
    assert (actual, "nesting" in str(reply)) == (status, status == 400)


def test_a_huge_prompt_is_refused(server):
    status, reply = server.call("/v1/completions", {"prompt": "word " * 3_000_000})
    assert (status, "context length" in reply["error"]["message"]) == (400, True)


def status_of(method, path, headers, app=None, **flags):
    """Through the middleware of a server with these flags. The status must be counted."""
    counted = Counter()
    guarded = AuthMiddleware(app or Response(), Settings.parse(flags), counted)
    response = TestClient(guarded).request(method, path, headers=headers)
    assert counted == {response.status_code: 1}
    return response.status_code


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "null", "Content-Type": "text/plain; a=application/json"}, 403),
        ({"Origin": "http://testserver:81", "Authorization": "Basic YTpi"}, 403),
        ({"Referer": "http://other.test/page"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({}, 200),
        ({"Origin": "http://testserver"}, 200),
        ({"Origin": "https://behind.a.proxy.test", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Origin": "app://desktop", "Content-Type": "application/json; charset=utf-8"}, 200),
    ],
)
def test_another_sites_page_can_change_nothing(headers, status):
    assert status_of("POST", "/abort_request", headers) == status
    assert status_of("GET", "/flush_cache", headers) == status
    assert status_of("GET", "/", headers) == 200  # as by a link


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"x-api-key": KEY}, 200),
        ({"x-api-key": KEY, "Origin": "app://desktop"}, 200),
        ({"x-api-key": KEY, "Authorization": "Bearer unset"}, 200),
        ({"x-api-key": "unset", "Authorization": f"Bearer {KEY}"}, 200),
        ({"x-api-key": "wrong"}, 401),
        ({"x-api-key": ""}, 401),
    ],
)
def test_anthropics_header(headers, status):
    assert status_of("POST", "/v1/messages", headers, api_key=KEY) == status


BOTH_KEYS = {"api_key": "user", "admin_api_key": "admin"}


@pytest.mark.parametrize(
    ("flags", "path", "statuses"),  # with no key, the inference key and the admin key
    [
        ({"api_key": "user"}, "/flush_cache", [401, 200, 401]),
        ({"api_key": "user"}, "/metrics", [401, 200, 401]),
        ({"admin_api_key": "admin"}, "/generate", [200, 200, 200]),
        ({"admin_api_key": "admin"}, "/flush_cache", [401, 401, 200]),
        ({"admin_api_key": "admin"}, "/reset_prefix_cache", [401, 401, 200]),
        (BOTH_KEYS, "/generate", [401, 200, 200]),
        (BOTH_KEYS, "/metrics", [401, 200, 200]),
        (BOTH_KEYS, "/abort_request", [401, 403, 200]),
        (BOTH_KEYS, "/flush_cache%0A", [401, 403, 200]),  # which the router matches too
        (BOTH_KEYS, "/start_profile", [401, 403, 200]),
        (BOTH_KEYS, "/stop_profile", [401, 403, 200]),
        (BOTH_KEYS | {"public_metrics": True}, "/metrics", [200, 200, 200]),
        (BOTH_KEYS | {"public_metrics": True}, "/server_info", [401, 200, 200]),
    ],
)
def test_what_each_key_opens(flags, path, statuses):
    offers = [{}, {"Authorization": "Bearer user"}, {"Authorization": "Bearer admin"}]
    assert [status_of("POST", path, headers, **flags) for headers in offers] == statuses


@pytest.mark.parametrize(
    ("origins", "allowed"),
    [([], None), ("https://other.test", None), ("https://ui.test/", "https://ui.test"), ("*", "*")],
)
def test_cors(origins, allowed):
    app, site = FastAPI(), {"Origin": "https://ui.test"}
    add_middleware(app, Settings(api_key=KEY, allowed_origins=origins), RequestStats(False))
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    preflight = TestClient(app).options("/generate", headers=site | asked)
    refusal = TestClient(app).post("/generate", headers=site, json={})
    assert (preflight.status_code == 200, refusal.status_code) == (bool(allowed), 401)
    for response in (preflight, refusal):  # a page can read why it was refused
        assert response.headers.get("Access-Control-Allow-Origin") == allowed
        assert "Access-Control-Allow-Credentials" not in response.headers


def test_a_fault_of_ours_is_logged_and_counted(caplog):
    assert status_of("POST", "/generate", {}, mock.AsyncMock(side_effect=KeyError("odd"))) == 500
    assert "KeyError: 'odd'" in caplog.text


@pytest.mark.parametrize(
    ("path", "status"), [("/health", 200), ("/v1/models", 200), ("/flush_cache", 405)]
)
def test_head(server, path, status):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        for _ in range(2):  # a stray body would spoil the second
            connection.request("HEAD", path, headers=server.headers)
            response = connection.getresponse()
            assert (response.status, response.read()) == (status, b"")
