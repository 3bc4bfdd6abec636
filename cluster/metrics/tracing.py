"""OpenTelemetry traces: a span for each HTTP request, and under it one for each choice.

A choice's spans are made from its timeline when it ends, so no step does any work for them.
Only a server with --otlp-traces-endpoint imports this module.
"""

import logging
import os
import time
from collections.abc import Mapping
from importlib.metadata import version
from itertools import pairwise
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as otlp_grpc
from opentelemetry.exporter.otlp.proto.http import trace_exporter as otlp_http
from opentelemetry.propagate import extract
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context

from outrider.cluster.frontend.output_processor import RequestState
from outrider.cluster.metrics.timeline import Timeline

# These quote a malformed `baggage` or `tracestate` header, even one from a client with no key.
_HEADER_LOGGERS = ("opentelemetry.baggage", "opentelemetry.trace.span")


class Tracer:
    def __init__(self, endpoint: str, model_name: str) -> None:
        for logger in map(logging.getLogger, _HEADER_LOGGERS):
            logger.setLevel(logging.ERROR)
        name = os.environ.get("OTEL_SERVICE_NAME") or "outrider"
        resource = Resource.create({"service.name": name, "service.version": version("outrider")})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer, self._model_name = self._provider.get_tracer("outrider"), model_name

    def start_http_span(self, method: str, headers: Mapping[str, str]) -> Span:
        """Continues the caller's trace, if the headers have a `traceparent`."""
        attributes = {"http.request.method": method}
        return self._tracer.start_span(method, extract(headers), SpanKind.SERVER, attributes)

    def end_http_span(self, span: Span, name: str, status: int, request_id: str | None) -> None:
        span.update_name(name)
        span.set_attributes(
            _present({"http.response.status_code": status, "outrider.request_id": request_id})
        )
        if status >= 500:
            span.set_status(StatusCode.ERROR)
        span.end()

    def record_choice(
        self, state: RequestState, timeline: Timeline, reason: str, failure: str | None
    ) -> None:
        now = time.monotonic()
        epoch = time.time() - now

        def nanoseconds(monotonic: float) -> int:
            return int((epoch + monotonic) * 1e9)

        span = self._tracer.start_span(
            "llm_request",
            set_span_in_context(timeline.http.span),
            attributes=self._attributes(state, timeline, reason, now),
            start_time=nanoseconds(state.arrival_time),
        )
        if failure:
            span.set_status(StatusCode.ERROR, failure)
        starts = {
            "tokenize": state.arrival_time,
            "queue": timeline.queued,
            "prefill": timeline.scheduled,
            "decode": timeline.first_token,
        }
        parent = set_span_in_context(span)
        for (stage, start), (_, end) in pairwise([*_present(starts).items(), ("", now)]):
            child = self._tracer.start_span(stage, parent, start_time=nanoseconds(start))
            child.end(nanoseconds(end))
        span.end(nanoseconds(now))

    def flush(self) -> None:
        """Blocks until the spans that have ended are sent."""
        self._provider.force_flush()

    def _attributes(
        self, state: RequestState, timeline: Timeline, reason: str, now: float
    ) -> dict[str, Any]:
        """With vLLM's names where it has them, so that queries written for it work."""
        request, scheduled, first_token = state.request, timeline.scheduled, timeline.first_token
        attributes = {
            "gen_ai.request.id": state.id,
            "gen_ai.request.max_tokens": request.max_length - len(request.prompt),
            "gen_ai.request.temperature": request.sampling.temperature,
            "gen_ai.request.top_p": request.sampling.top_p,
            "gen_ai.response.model": self._model_name,
            "gen_ai.response.finish_reasons": [reason],
            "gen_ai.usage.prompt_tokens": len(request.prompt),
            "gen_ai.usage.completion_tokens": len(state.tokens),
            "gen_ai.latency.time_in_queue": scheduled and scheduled - timeline.queued,
            "gen_ai.latency.time_to_first_token": first_token and first_token - state.arrival_time,
            "gen_ai.latency.e2e": now - state.arrival_time,
            "outrider.cached_tokens": state.num_cached_tokens,
            "outrider.verify_steps": state.num_verify_steps,
        }
        return _present(attributes)


def _present(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _exporter(endpoint: str) -> SpanExporter:
    """OTLP over HTTP for a URL with a path, and else over gRPC, which has no paths."""
    url = urlsplit(endpoint if "//" in endpoint else f"//{endpoint}")
    if url.path.strip("/"):
        return otlp_http.OTLPSpanExporter(endpoint)
    return otlp_grpc.OTLPSpanExporter(url.netloc, insecure=url.scheme != "https")
