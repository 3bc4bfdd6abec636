"""What the log, the metrics and the traces know of a request beside its tokens."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class HttpRequest:
    """An HTTP request, as its line in the access log and its span describe it."""

    id: str | None = None  # its X-Request-Id
    span: Any = None  # OpenTelemetry's, if it is traced
    num_prompt_tokens: int = 0  # summed over its choices
    num_output_tokens: int = 0


# Set for the task that handles a request, so that no route has to pass it along.
current_http_request = ContextVar[HttpRequest]("current_http_request")


@dataclass(slots=True)
class Timeline:
    """When one choice entered each stage, by `time.monotonic`."""

    http: HttpRequest
    queued: float
    scheduled: float | None = None
    first_token: float | None = None
