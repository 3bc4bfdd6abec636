"""Makes Serve's proxy answer 503 until the API server has started, and send one X-Request-Id.

By itself the proxy answers 404 until it learns of the route, and then holds requests unanswered.
It loads this file by RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH, which deploy/ray.env also sets.
"""

from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

from outrider.cluster.api.http.errors import error_response
from outrider.cluster.api.http.server import with_one_request_id
from outrider.cluster.serve.ray_internals import proxy_router

API_DEPLOYMENT = "Api"
_PROXYS_OWN_PREFIX = "/-/"


def middleware() -> list[Middleware]:
    return [Middleware(_ApiProxy)]


class _ApiProxy:
    """The proxy may serve other applications too, whose requests pass untouched."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._router = app, proxy_router(app)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or _PROXYS_OWN_PREFIX in scope["path"]:
            return await self._app(scope, receive, send)
        path, is_starting = scope["path"], False
        if not (route := self._router.match_route(path)):
            is_starting = path == "/health" or not self._router.handles
        elif (handle := route[1]).deployment_name == API_DEPLOYMENT:
            is_starting = not handle.running_replicas_populated()
            send = with_one_request_id(scope, send)  # Serve adds its header after the route's
            scope["headers"] = list(map(_readable, scope["headers"]))
        if is_starting:
            refusal = error_response(HTTPException(503, "the server is starting"), path)
            return await refusal(scope, receive, send)
        return await self._app(scope, receive, send)


def _readable(header: tuple[bytes, bytes]) -> tuple[bytes, bytes]:
    """Serve fails a request whose id is not UTF-8."""
    name, value = header
    return (
        (name, quote(value).encode()) if name == b"x-request-id" and not value.isascii() else header
    )
