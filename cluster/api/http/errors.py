"""Errors as HTTP responses, in OpenAI's format or in Anthropic's."""

import logging

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from outrider.cluster.api.http.body import Json
from outrider.cluster.metrics.log_format import with_fields
from outrider.cluster.metrics.timeline import HttpRequest, current_http_request
from outrider.configs.errors import OutriderError, RequestError

logger = logging.getLogger(__name__)

_KEPT_CHARACTERS = 250  # at each end of a message, which may quote megabytes of the request
_ANTHROPIC_PATH = "/v1/messages"
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_response(error: Exception, path: str = "") -> JSONResponse:
    """The error in the format of the protocol that `path` belongs to."""
    status, message = describe(error)
    write = _anthropic_body if _ANTHROPIC_PATH in path else _openai_body
    return JSONResponse(write(status, message), status, getattr(error, "headers", None))


def openai_error(error: Exception) -> Json:
    return _openai_body(*describe(error))


def anthropic_error(error: Exception) -> Json:
    return _anthropic_body(*describe(error))


def describe(error: Exception) -> tuple[int, str]:
    """The status and the message. Also logs an error that is a fault of ours."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, OutriderError):
        status, message = 400 if isinstance(error, RequestError) else 503, str(error)
    else:
        fields = with_fields(request_id=current_http_request.get(HttpRequest()).id)
        logger.error("A request has met an internal error", exc_info=error, extra=fields)
        status, message = 500, f"internal error ({type(error).__name__}); see the server's log"
    if len(message) > 2 * _KEPT_CHARACTERS:
        message = f"{message[:_KEPT_CHARACTERS]} ... {message[-_KEPT_CHARACTERS:]}"
    # JSON can spell characters that UTF-8 cannot.
    return status, message.encode(errors="replace").decode()


def _anthropic_body(status: int, message: str) -> Json:
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def _openai_body(status: int, message: str) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}
