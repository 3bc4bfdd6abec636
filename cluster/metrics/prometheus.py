"""The Prometheus metrics. A replica's are labelled with its name, so they restart with it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import accumulate
from typing import Any

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from outrider.cluster.ipc.stats import EngineStats, ReplicaReport
from outrider.cluster.metrics.request_stats import Histogram, RequestStats
from outrider.configs.cache_kind import CacheKind

_POOLS = {
    CacheKind.FULL: ("kv_pages", "KV pages"),
    CacheKind.SLIDING_WINDOW: ("window_pages", "KV pages of windowed layers"),
    CacheKind.RECURRENT: ("recurrent_states", "State slots of recurrent layers"),
}
# These label values are exported from the start, or a rate would miss the first of each.
_FINISH_REASONS = ("stop", "length", "abort", "error")
_STATUS_CODES = (200, 400, 401, 413, 429, 503)


def build_info() -> dict[str, str]:
    """The labels of `outrider_build_info`."""
    libraries = {f"{name}_version": version(name) for name in ("torch", "triton", "ray")}
    return {"version": version("outrider"), **libraries}


@dataclass
class MetricsCollector(Collector):
    stats: Mapping[int, RequestStats]  # by the API server's rank
    has_several_servers: bool
    reports: Sequence[ReplicaReport]
    model_name: str
    build: Mapping[str, str]

    def collect(self) -> Iterator[Metric]:
        for family in (
            _family("build_info", "Versions", [*self.build], [([*self.build.values()], 1)]),
            *self._api_metrics(),
            *self._replica_metrics(),
            *self._scheduler_metrics(),
            *self._speculation_metrics(),
            *self._training_metrics(),
            *self._rank_metrics(),
        ):
            for sample in family.samples:
                sample.labels["model_name"] = self.model_name
            yield family

    def _api_metrics(self) -> Iterable[Metric]:
        """Each server has its own series, since a sum would fall when one of them restarts."""
        families: dict[str, Metric] = {}
        for rank, stats in sorted(self.stats.items()):
            for own in (*self._histograms(stats), *self._request_metrics(stats)):
                for sample in own.samples if self.has_several_servers else ():
                    sample.labels["api_server"] = str(rank)
                if (first := families.setdefault(own.name, own)) is not own:
                    first.samples += own.samples
        return families.values()

    def _histograms(self, stats: RequestStats) -> Iterator[Metric]:
        first_token = stats.time_to_first_token
        for name, meaning, histogram in (
            ("request_queue_time_seconds", "From tokenization to the first step", stats.queue_time),
            ("time_to_first_token_seconds", "From arrival to the first token", first_token),
            ("inter_token_latency_seconds", "A step's time, per token", stats.inter_token),
            ("request_latency_seconds", "From arrival to the end", stats.end_to_end),
            ("request_prompt_tokens", "A prompt's length", stats.prompt_lengths),
            ("request_generation_tokens", "An output's length", stats.output_lengths),
        ):
            yield _histogram(name, meaning, histogram)

    def _request_metrics(self, stats: RequestStats) -> Iterator[Metric]:
        reasons = [((reason,), stats.finish_reasons[reason]) for reason in _FINISH_REASONS]
        yield _family("requests_total", "Choices that have ended", ["finish_reason"], reasons)
        codes = sorted({*_STATUS_CODES, *stats.status_codes})
        responses = [((code,), stats.status_codes[code]) for code in codes]
        yield _family("http_responses_total", "Responses on every route", ["code"], responses)
        for name, meaning, value in (
            ("prompt_tokens_total", "Prompt tokens", stats.num_prompt_tokens),
            ("cached_tokens_total", "Prompt tokens found in the cache", stats.num_cached_tokens),
            ("generation_tokens_total", "Output tokens", stats.num_output_tokens),
        ):
            yield _family(name, meaning, [], [((), value)])

    def _replica_metrics(self) -> Iterator[Metric]:
        # Every server sees every failure, so only one's count is given.
        restarts = [((), self.stats[min(self.stats)].num_restarts)]
        yield _family("replica_restarts_total", "Replicas that failed", [], restarts)
        yield _family("replicas", "Replicas that take requests", [], [((), len(self.reports))])

    def _scheduler_metrics(self) -> Iterator[Metric]:
        each = self._each_replica
        yield each("requests_running", "Requests in the batch", lambda s: s.counts.num_running)
        yield each("requests_waiting", "Requests in the queue", lambda s: s.counts.num_waiting)
        yield each("preemptions_total", "Requests sent back", lambda s: s.counts.num_preemptions)
        yield each("steps_total", "Steps", lambda s: s.num_steps)
        for kind, (name, meaning) in _POOLS.items():
            yield self._by_label("state", name, meaning, partial(_page_states, kind))
        yield self._by_label(
            "state",
            "host_pages",
            "KV pages in host memory",
            lambda s: {"free": s.host_pages.free, "cached": s.host_pages.cached},
        )

    def _speculation_metrics(self) -> Iterator[Metric]:
        each, by = self._each_replica, self._by_label
        yield each(
            "step_tokens_total",
            "Tokens from decoding steps",
            lambda s: s.counts.num_verified_tokens,
        )
        yield each(
            "verify_steps_total", "Decoding steps of requests", lambda s: s.counts.num_verify_steps
        )
        yield each(
            "tokens_per_step",
            "Since the replica started",
            lambda s: s.counts.num_verified_tokens / max(s.counts.num_verify_steps, 1),
        )
        yield by(
            "depth",
            "spec_offered_total",
            "Trees that could reach this depth",
            lambda s: _at_least(s.num_trees_by_depth, s),
        )
        yield by(
            "depth",
            "spec_accepted_total",
            "Trees that were accepted to this depth",
            lambda s: _at_least(s.num_trees_by_accepted, s),
        )
        yield by(
            "dimension",
            "tree_shape",
            "The shape in use",
            lambda s: {"depth": s.shape.depth, "topk": s.shape.topk, "nodes": s.shape.size},
        )

    def _training_metrics(self) -> Iterator[Metric]:
        stats = {r.name: r.stats.draft_training for r in self.reports if r.stats.draft_training}
        for name, meaning, field in (
            ("steps_total", "Training steps of the drafter", "num_steps"),
            ("swaps_total", "Times that a better drafter was swapped in", "num_swaps"),
            ("accept_length", "Of chains, on held-out requests", "accept_length"),
            ("gain", "What the swaps have multiplied that by", "gain"),
        ):
            if samples := [((replica,), getattr(own, field)) for replica, own in stats.items()]:
                yield _family(f"online_training_{name}", meaning, ["replica"], samples)

    def _rank_metrics(self) -> Iterator[Metric]:
        labels = ["replica", "rank", "role"]
        ranks = [
            ((report.name, rank, report.ranks[rank].role), worker_stats)
            for report in self.reports
            for rank, worker_stats in sorted(report.stats.worker_stats.items())
        ]
        seconds = [(values, worker_stats.step_seconds) for values, worker_stats in ranks]
        yield _family("rank_step_seconds", "A recent step's time", labels, seconds)
        memory = [(values, worker_stats.memory_bytes) for values, worker_stats in ranks]
        yield _family("rank_memory_bytes", "Held on the rank's device", labels, memory)

    def _each_replica(
        self, name: str, meaning: str, read: Callable[[EngineStats], float]
    ) -> Metric:
        samples = [((report.name,), read(report.stats)) for report in self.reports]
        return _family(name, meaning, ["replica"], samples)

    def _by_label(
        self,
        label: str,
        name: str,
        meaning: str,
        read: Callable[[EngineStats], Mapping[Any, float]],
    ) -> Metric:
        samples = [((r.name, key), v) for r in self.reports for key, v in read(r.stats).items()]
        return _family(name, meaning, ["replica", label], samples)


def _page_states(kind: CacheKind, stats: EngineStats) -> dict[str, int]:
    pages = stats.pages[kind]
    return {"free": pages.free, "cached": pages.cached, "held": pages.held}


def _at_least(counts: dict[int, int], stats: EngineStats) -> dict[int, int]:
    """Turns counts by depth into counts of that depth or more."""
    depths = range(1, max(stats.num_trees_by_depth, default=0) + 1)
    return {depth: sum(n for own, n in counts.items() if own >= depth) for depth in depths}


def _family(
    name: str, meaning: str, labels: list[str], samples: Iterable[tuple[Sequence[Any], float]]
) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"outrider_{name}", meaning, labels=labels)
    for values, number in samples:
        family.add_metric(list(map(str, values)), number)
    return family


def _histogram(name: str, meaning: str, histogram: Histogram) -> Metric:
    buckets = zip([*map(str, histogram.bounds), "+Inf"], accumulate(histogram.counts), strict=True)
    return HistogramMetricFamily(f"outrider_{name}", meaning, [*buckets], histogram.total)
