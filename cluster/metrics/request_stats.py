"""The API's own counters, histograms and request log, across all replicas."""

import logging
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from outrider.cluster.frontend.output_processor import RequestState
from outrider.cluster.metrics.log_format import with_fields
from outrider.cluster.metrics.timeline import HttpRequest, Timeline, current_http_request

if TYPE_CHECKING:
    from outrider.cluster.metrics.tracing import Tracer

logger = logging.getLogger(__name__)

# From 0.1 ms to 1,000 s, and from 1 token to a million.
_SECONDS = (*(float(f"{m}e{e}") for e in range(-4, 3) for m in (1, 2, 3, 5, 7)), 1000.0)
_TOKENS = (*(float(f"{m}e{e}") for e in range(6) for m in (1, 2, 5)), 1e6)


class Histogram:
    """Used over prometheus-client's, which takes a lock and counts only one event a call."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds, self.counts, self.total = bounds, [0] * (len(bounds) + 1), 0.0

    def add(self, total: float, count: int = 1) -> None:
        """Records `count` events, whose values add up to `total`."""
        self.counts[bisect_left(self.bounds, total / count)] += count
        self.total += total


class RequestStats:
    """Hears of each choice's stages: `on_submit`, `on_start`, `on_step` and `on_finish`."""

    def __init__(self, logs_requests: bool, tracer: "Tracer | None" = None) -> None:
        self.logs_requests, self.tracer = logs_requests, tracer
        self.queue_time, self.time_to_first_token = Histogram(_SECONDS), Histogram(_SECONDS)
        self.inter_token, self.end_to_end = Histogram(_SECONDS), Histogram(_SECONDS)
        self.prompt_lengths, self.output_lengths = Histogram(_TOKENS), Histogram(_TOKENS)
        self.finish_reasons, self.status_codes = Counter[str](), Counter[int]()
        self.num_prompt_tokens = self.num_cached_tokens = self.num_output_tokens = 0
        self.num_restarts = 0
        self._timelines: dict[RequestState, Timeline] = {}  # of the unfinished choices

    def __getstate__(self) -> dict[str, object]:
        """Only the counts go to another API server."""
        return vars(self) | {"tracer": None, "_timelines": {}}

    def on_submit(self, states: Sequence[RequestState]) -> None:
        http, now = current_http_request.get(HttpRequest()), time.monotonic()
        self._timelines |= {state: Timeline(http, now) for state in states}

    def on_start(self, state: RequestState) -> None:
        """It may come again: once a grammar has compiled, and after a preemption or failover."""
        if not state.num_steps:
            self._timelines[state].scheduled = time.monotonic()

    def on_step(self, state: RequestState, seconds: float) -> None:
        """Records a request's latest step, `seconds` after its previous one or its arrival."""
        num_tokens = state.accept_lengths[-1]
        self.num_output_tokens += num_tokens
        if state.num_steps > 1:
            if num_tokens:
                self.inter_token.add(seconds, num_tokens)
        elif state.finish_reason != "abort":
            timeline = self._timelines[state]
            timeline.first_token = time.monotonic()
            self.queue_time.add((timeline.scheduled or timeline.first_token) - timeline.queued)
            self.time_to_first_token.add(seconds)
            self.num_prompt_tokens += len(state.request.prompt)
            self.num_cached_tokens += state.num_cached_tokens

    def on_finish(self, state: RequestState, seconds: float, failure: str | None) -> None:
        timeline, prompt = self._timelines.pop(state), state.request.prompt
        timeline.http.num_prompt_tokens += len(prompt)
        timeline.http.num_output_tokens += len(state.tokens)
        reason = "error" if failure else state.finish_reason or "abort"
        self.finish_reasons[reason] += 1
        if reason in ("stop", "length"):
            self.end_to_end.add(seconds)
            self.prompt_lengths.add(len(prompt))
            self.output_lengths.add(len(state.tokens))
        if self.tracer:
            self.tracer.record_choice(state, timeline, reason, failure)

        fields = with_fields(request_id=timeline.http.id)
        if failure:
            logger.warning("Request %s failed: %s", state.id, failure, extra=fields)
        if self.logs_requests:
            logger.info(
                "Request %s: %s after %d + %d tokens and %.2f s. Prompt: %r",
                *(state.id, reason, len(prompt), len(state.tokens), seconds),
                state.tokenizer.decode(prompt),
                extra=fields,
            )
