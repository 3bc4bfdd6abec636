"""Serves the API on the public port, with no proxy in front of it.

Every API server listens on that one port, and the kernel spreads connections among them.
"""

import asyncio
import contextlib
import socket
import uuid

import uvicorn
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from outrider.cluster.api.http.no_upgrade import NoUpgradeProtocol
from outrider.configs.errors import ConfigError
from outrider.configs.server_settings import ServerSettings

_KEEP_ALIVE_SECONDS = 90  # longer than load balancers keep an idle connection
_REQUEST_ID = "x-request-id"
# Serve's proxy answers these, and probes rely on them.
_PROXY_ROUTES = {
    "/-/healthz": PlainTextResponse("success"),
    "/-/routes": JSONResponse({"/": "outrider"}),
}


def serve_http(app: ASGIApp, settings: ServerSettings) -> asyncio.Task[None]:
    """The port is open when this returns."""
    host, port = settings.host, settings.port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, reuse_port=True)
    except OSError as error:
        raise ConfigError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    config = uvicorn.Config(
        _WithoutProxy(app),
        interface="asgi3",
        lifespan="off",
        http=NoUpgradeProtocol,
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
    )
    return asyncio.create_task(uvicorn.Server(config).serve([listener]))


class _WithoutProxy:
    """Does what Serve's proxy would: gives a request an id, and cancels it if its client leaves."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if response := _PROXY_ROUTES.get(scope["path"]):
            return await response(scope, receive, send)
        send = with_one_request_id(scope, send, default=(new_id := str(uuid.uuid4())))
        MutableHeaders(scope=scope).setdefault(_REQUEST_ID, new_id)  # for the log
        # From this version on, Starlette leaves disconnects to us, which saves two tasks a stream.
        scope["asgi"] = {**scope["asgi"], "spec_version": "2.4"}
        deadline, watchers = asyncio.timeout(None), []

        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            deadline.reschedule(0)

        async def receive_body() -> Message:
            message = await receive()
            if not message.get("more_body"):
                watchers.append(asyncio.create_task(cancel_on_disconnect()))
            return message

        with contextlib.suppress(TimeoutError):
            async with deadline:
                try:
                    await self._app(scope, receive_body, send)
                finally:
                    for watcher in watchers:
                        watcher.cancel()


def with_one_request_id(scope: Scope, send: Send, default: str | None = None) -> Send:
    """A response's id is the client's, or else the route's, or else `default`."""
    given = Headers(scope=scope).get(_REQUEST_ID)

    async def send_one(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = MutableHeaders(scope=message)
            if request_id := given or headers.get(_REQUEST_ID) or default:
                headers[_REQUEST_ID] = request_id
        await send(message)

    return send_one
