"""The API server's own port, in this process."""

import asyncio

import pytest
from starlette.requests import Request
from starlette.responses import Response

from outrider.cluster.api.http.server import serve_http
from outrider.configs.server_settings import ServerSettings
from tests.support.servers import free_port

OFFER = (
    b"POST / HTTP/1.1\r\nHost: a\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
    b"Connection: Upgrade, HTTP2-Settings"
)


async def echo(scope, receive, send):
    await Response(b"[%s]" % await Request(scope, receive).body())(scope, receive, send)


async def exchange(pieces):
    """All that the server writes on one connection."""
    server = serve_http(echo, ServerSettings(port=(port := free_port())))
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        for piece in pieces:
            writer.write(piece)
            await asyncio.sleep(0.01)
        return await asyncio.wait_for(reader.read(), 10)
    finally:
        writer.close()
        server.cancel()


@pytest.mark.parametrize("size", [1000, 20])
def test_a_request_that_offers_http2_keeps_its_body(size, caplog):
    data = OFFER + b"\r\nContent-Length: 3\r\n\r\none"
    data += OFFER + b", close\r\nTransfer-Encoding: chunked\r\n\r\n3\r\ntwo\r\n0\r\n\r\n"
    answer = asyncio.run(exchange(data[n : n + size] for n in range(0, len(data), size)))
    _, first, second = answer.split(b"HTTP/1.1 200 OK")
    assert (first[-5:], second[-5:]) == (b"[one]", b"[two]")
    assert not [record for record in caplog.records if record.levelname != "INFO"]


@pytest.mark.parametrize("start", [b"hello", b"CONNECT a:1 HTTP/1.1\r\nUpgrade: h2c"])
def test_what_is_no_request_gets_a_400(start):
    assert asyncio.run(exchange([start + b"\r\n\r\n"])).startswith(b"HTTP/1.1 400")
