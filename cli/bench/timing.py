"""Per-request timings, and their summary as one row of results."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

Row = dict[str, str | int | float | None]


@dataclass
class Timing:
    sent: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)  # of each piece of output
    num_tokens: int = 0

    def mark(self) -> None:
        """Records that output arrived now."""
        self.arrivals.append(time.perf_counter())


def summarize(concurrency: int, timings: Sequence[Timing]) -> Row:
    """Tokens come in bursts, so a request's time between them is its mean (TPOT).

    A mean hides a stall, which the pauses between pieces of output (ITL) show.
    """
    seconds = max(t.arrivals[-1] for t in timings) - min(t.sent for t in timings)
    ttfts = [t.arrivals[0] - t.sent for t in timings]
    tpots = [
        (t.arrivals[-1] - t.arrivals[0]) / (t.num_tokens - 1) for t in timings if t.num_tokens > 1
    ]
    pauses = [pause for t in timings for pause in np.diff(t.arrivals)]
    return {
        "concurrency": concurrency,
        "requests": len(timings),
        "requests/s": len(timings) / seconds,
        "tokens/s": sum(t.num_tokens for t in timings) / seconds,
        "first token, ms": _milliseconds(ttfts, 50),
        "first token p99, ms": _milliseconds(ttfts, 99),
        "between tokens, ms": _milliseconds(tpots, 50),
        "between tokens p99, ms": _milliseconds(tpots, 99),
        "pause p99, ms": _milliseconds(pauses, 99),
    }


def result_row(
    engine: str,
    kind: str | None,  # of a workload, which then names the row
    summary: Row,
    tokens_a_step: float | None = None,
    is_simulated: bool = False,
    memory_bytes: int | None = None,
) -> Row:
    return {
        **({"workload": kind} if kind else {"engine": engine}),
        **summary,
        "tokens a step" + ", simulated" * is_simulated: tokens_a_step,
        "peak memory, GiB": memory_bytes and memory_bytes / 2**30,
    }


def _milliseconds(seconds: Sequence[float], percentile: int) -> float | None:
    return 1000 * float(np.percentile(seconds, percentile)) if seconds else None
