"""Errors in OpenAI's form, and server-sent events."""

from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from typing import Any

import msgspec
from fastapi import Request
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException

from ...configs.errors import RequestError
from .fleet import UnavailableError


def error_body(status: int, message: str) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    # A message may quote the request, whose JSON can spell characters that UTF-8 cannot.
    message = message.encode(errors="replace").decode()
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


async def error_response(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        body = error_body(error.status_code, error.detail)
        return JSONResponse(body, error.status_code, error.headers)
    status = 400 if isinstance(error, RequestError) else 503
    return JSONResponse(error_body(status, str(error)), status)


def event_stream(
    updates: AsyncGenerator[dict[int, str], None],
    on_text: Callable[[int, str], Iterable[dict[str, Any]]],
    on_end: Callable[[], Iterable[dict[str, Any]]] = tuple,
) -> StreamingResponse:
    """Sends the events that the callbacks make. Those that are ready together go in one write."""

    async def body() -> AsyncGenerator[bytes, None]:
        try:
            async with aclosing(updates):
                async for texts in updates:
                    events = [event for item in texts.items() for event in on_text(*item)]
                    if events:
                        yield _encode(events)
            last_events = on_end()
        except UnavailableError as error:
            last_events = [error_body(503, str(error))]
        yield _encode(last_events) + b"data: [DONE]\n\n"

    return StreamingResponse(body(), media_type="text/event-stream")


def _encode(events: Iterable[dict[str, Any]]) -> bytes:
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(event) for event in events)
