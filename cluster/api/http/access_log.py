"""Gives each HTTP request a line in the log and, if tracing is on, a span. Neither has its text."""

import logging
import string
import time
from typing import TYPE_CHECKING
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from outrider.cluster.metrics.log_format import with_fields
from outrider.cluster.metrics.timeline import HttpRequest, current_http_request

if TYPE_CHECKING:
    from outrider.cluster.metrics.tracing import Tracer

logger = logging.getLogger(__name__)

_PROBES = ("/health", "/health_generate", "/metrics")  # they come every few seconds, for ever
_CLIENT_LEFT = 499  # nginx's code
_MAX_CHARACTERS = 256


class AccessLogMiddleware:
    def __init__(self, app: ASGIApp, is_logged: bool, tracer: "Tracer | None") -> None:
        self._app, self._is_logged, self._tracer = app, is_logged, tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, headers, method = time.monotonic(), Headers(scope=scope), scope["method"]
        is_probe = scope["path"].removeprefix(scope.get("root_path", "")) in _PROBES
        tracer = None if is_probe else self._tracer
        # Serve's proxy makes up an id for a request that has none.
        request = HttpRequest(_as_word(headers.get("x-request-id")))
        request.span = tracer and tracer.start_http_span(method, headers)
        status, response_id = _CLIENT_LEFT, None

        async def observed_send(message: Message) -> None:
            nonlocal status, response_id
            if message["type"] == "http.response.start":
                status, response_id = message["status"], Headers(scope=message).get("x-request-id")
            await send(message)

        previous = current_http_request.set(request)
        try:
            await self._app(scope, receive, observed_send)
        finally:
            current_http_request.reset(previous)
            if tracer:  # named for the route and not the path, which may hold an id
                name = f"{method} {route.path}" if (route := scope.get("route")) else method
                tracer.end_http_span(request.span, name, status, request.id)
            if self._is_logged:
                fields = with_fields(
                    status=status,
                    seconds=round(time.monotonic() - start, 3),
                    client=scope.get("client") and scope["client"][0],
                    request_id=request.id,
                    response_id=response_id,
                    prompt_tokens=request.num_prompt_tokens or None,
                    output_tokens=request.num_output_tokens if request.num_prompt_tokens else None,
                )
                level = logging.DEBUG if is_probe and status == 200 else logging.INFO
                logger.log(level, "%s %s", method, _as_word(scope["path"]), extra=fields)


def _as_word(text: str | None) -> str | None:
    """A client's text, cut short and percent-encoded, so that it cannot pass for other fields."""
    return quote(text[:_MAX_CHARACTERS], string.punctuation, errors="replace") if text else None
