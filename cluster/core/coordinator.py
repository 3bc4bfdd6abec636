"""Keeps a replica's schedulers, one for each attention group, in step with each other.

With DP attention the groups share the MLP's collectives. So every step has one tree shape, and a
plan for every group, idle or not.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import compress

from outrider.cluster.ipc.messages import EngineCoreOutput, EngineCoreRequest
from outrider.cluster.ipc.stats import EngineStats, PageCounts, SchedulerStats, WorkerStats, add_up
from outrider.cluster.routing.prefix_affinity import PrefixAffinity
from outrider.cluster.scheduler.batch import ScheduledBatch
from outrider.cluster.scheduler.config import SchedulerConfig
from outrider.cluster.scheduler.scheduler import Scheduler
from outrider.cluster.scheduler.speculation.acceptance import AcceptanceStats
from outrider.cluster.scheduler.speculation.online_training import TrainingPlanner
from outrider.cluster.scheduler.speculation.tuner import TreeShapeTuner
from outrider.cluster.scheduler.suffix_cache import SuffixCache
from outrider.configs.cache_kind import CacheKind
from outrider.configs.engine import EngineConfig
from outrider.configs.speculative.tree_shape import MAX_IN_FLIGHT
from outrider.workers.messages import Capacity, StepCost, StepPlan, StepResult


class Coordinator:
    def __init__(
        self, schedulers: Sequence[Scheduler], tuner: TreeShapeTuner, acceptance: AcceptanceStats
    ) -> None:
        self.schedulers, self.tuner, self._acceptance = schedulers, tuner, acceptance
        self.in_flight: deque[list[ScheduledBatch]] = deque()
        self.num_steps = 0
        self._affinity = PrefixAffinity[Scheduler]()

    @classmethod
    def of(
        cls,
        config: EngineConfig,
        capacity: Capacity,
        costs: Sequence[StepCost],
        training: TrainingPlanner | None = None,
    ) -> "Coordinator":
        own, draft = SchedulerConfig.of(config, capacity), config.draft
        num_microbatches = MAX_IN_FLIGHT if own.uses_microbatches else 1
        is_ngram = bool(draft and draft.algorithm == "NGRAM")
        size = config.settings.speculative_suffix_cache_size
        suffix_cache = SuffixCache(size) if size else None
        is_untrained = config.settings.load_format == "dummy" or (draft and draft.is_new)
        return cls(
            [
                Scheduler(own, suffix_cache, training, n)
                for n in range(config.topology.attn_dp_size)
            ],
            TreeShapeTuner(config.tree_shapes, costs, num_microbatches, is_ngram),
            AcceptanceStats(None if is_untrained else draft),
        )

    @property
    def is_idle(self) -> bool:
        return not (self.in_flight or any(s.num_requests for s in self.schedulers))

    def add(self, request: EngineCoreRequest) -> None:
        loads = {scheduler: scheduler.num_requests for scheduler in self.schedulers}
        self._affinity.choose(request.prompt, loads, request.cache_salt).add(request)
        if request.prediction:
            self.tuner.expect_hits(sum(loads.values()) + 1)

    def abort(self, request_id: str) -> None:
        for scheduler in self.schedulers:
            scheduler.finish(request_id)

    def retract(self) -> None:
        for scheduler in self.schedulers:
            scheduler.retract()

    def flush_cache(self) -> None:
        for scheduler in self.schedulers:
            scheduler.kv_cache.flush(scheduler.running.values())
            if scheduler.suffix_cache:
                scheduler.suffix_cache.clear()

    def schedule(self) -> list[StepPlan]:
        """The next step's plans, or none if there is no work or enough steps are in flight."""
        if len(self.in_flight) >= MAX_IN_FLIGHT:
            return []
        schedulers = self.schedulers
        num_rows = max(len(s.running) for s in schedulers)
        if not (num_rows or any(s.waiting for s in schedulers)):
            if not any(s.num_requests for s in schedulers):
                return []
            for scheduler in schedulers:
                scheduler.skip_grammar_wait()
        if num_rows and not any(s.num_speculating for s in schedulers):
            shape = self.tuner.choose_plain()
        else:
            shape = self.tuner.choose(max(scheduler.load for scheduler in schedulers))
        batches = [scheduler.schedule(self.num_steps, shape) for scheduler in schedulers]
        if all(batch.is_empty for batch in batches):
            return []
        self.in_flight.append(batches)
        self.num_steps += 1
        return [s.make_plan(batch, batches) for s, batch in zip(schedulers, batches, strict=True)]

    def commit(
        self, results: Sequence[StepResult], host_seconds: float = 0
    ) -> list[EngineCoreOutput]:
        """Takes each group's result of the oldest step in flight."""
        batches, outputs = self.in_flight.popleft(), []
        self._observe_acceptance(batches, results)
        if not any(batch.prefills for batch in batches):
            self.tuner.observe_host(host_seconds)
        for scheduler, batch, result in zip(self.schedulers, batches, results, strict=True):
            outputs += scheduler.commit(batch, result)
        return outputs

    def stats(self, worker_stats: dict[int, WorkerStats]) -> EngineStats:
        own = self._acceptance
        trees = (dict(own.num_trees_by_depth), dict(own.num_trees_by_accepted))
        counts = ({kind: self.pages(kind) for kind in CacheKind}, self.counts(), self.num_steps)
        host_pages = add_up([scheduler.kv_cache.host.counts() for scheduler in self.schedulers])
        training = planner.stats if (planner := self.schedulers[0].training) else None
        return EngineStats(*counts, self.tuner.shape, *trees, worker_stats, host_pages, training)

    def counts(self) -> SchedulerStats:
        return add_up([scheduler.counts() for scheduler in self.schedulers])

    def pages(self, kind: CacheKind = CacheKind.FULL) -> PageCounts:
        return add_up([scheduler.kv_cache.counts(kind) for scheduler in self.schedulers])

    def _observe_acceptance(
        self, batches: Sequence[ScheduledBatch], results: Sequence[StepResult]
    ) -> None:
        shape = batches[0].shape
        lengths: list[int] = []
        sizes: list[int] = []  # of the same trees, under a node budget
        for batch, result in zip(batches, results, strict=True):
            lengths += _measured(batch, map(len, result.accepted_tokens))
            if result.tree_sizes:
                sizes += _measured(batch, result.tree_sizes)
        caught_up = any(batch.catch_ups for batch in batches)
        if self.tuner.observe(shape, len(lengths), sum(lengths), caught_up):
            if shape.max_size:  # a tree that got only its root says nothing of the drafter
                lengths = [*compress(lengths, (size > 1 for size in sizes))]
            self._acceptance.observe(shape, lengths)


def _measured(batch: ScheduledBatch, by_tree: Iterable[int]) -> Iterable[int]:
    if not (batch.shape.depth and batch.unmeasured_rows):
        return by_tree
    trees = zip(batch.decodes, by_tree, strict=True)
    return (value for request, value in trees if request.row not in batch.unmeasured_rows)
