"""The statistics that a replica reports, for `/server_info`, `/metrics` and the log."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from msgspec import Struct

from outrider.cluster.ipc.messages import CoreStatus
from outrider.cluster.ipc.transport import Endpoint
from outrider.configs.cache_kind import CacheKind
from outrider.configs.speculative.tree_shape import TreeShape


class PageCounts(NamedTuple):
    total: int = 0
    free: int = 0
    cached: int = 0  # in the prefix cache and held by no request, so they can be evicted
    held: int = 0


class SchedulerStats(NamedTuple):
    num_running: int
    num_waiting: int
    num_preemptions: int
    num_output_tokens: int
    num_verify_steps: int  # summed over requests
    num_verified_tokens: int  # the output of those steps: all but each request's first token


Counts = TypeVar("Counts", PageCounts, SchedulerStats)


def add_up(counts: Sequence[Counts]) -> Counts:
    return type(counts[0])(*map(sum, zip(*counts, strict=True)))


class DraftTrainingStats(NamedTuple):
    """Online training's. The last two are measured on held-out requests, with chains."""

    num_steps: int = 0
    num_swaps: int = 0
    accept_length: float = 0.0  # of the drafter that serves; 0 until it has been measured
    gain: float = 1.0  # in accept length: the product of every swap's

    def as_json(self) -> dict[str, float]:
        """The keys are public, so renaming a field must not change one."""
        return dict(zip(("steps", "swaps", "accept_length", "gain"), self, strict=True))


class WorkerStats(Struct, frozen=True, array_like=True, tag="worker_stats"):
    """What a rank sends its engine core once a second."""

    rank: int
    step_seconds: float
    memory_bytes: int


@dataclass(frozen=True)
class EngineStats:
    """An engine core's counters, summed over its attention groups."""

    pages: dict[CacheKind, PageCounts]  # zeros for a kind that the model lacks
    counts: SchedulerStats
    num_steps: int
    shape: TreeShape
    num_trees_by_depth: dict[int, int]
    num_trees_by_accepted: dict[int, int]  # by the number of draft tokens accepted
    worker_stats: dict[int, WorkerStats]  # by rank
    host_pages: PageCounts  # of the full-attention group
    draft_training: DraftTrainingStats | None = None


@dataclass(frozen=True)
class RankInfo:
    role: str
    rank: int
    attention_group: int
    node: str
    pid: int
    device: str
    weight_bytes: int
    groups: dict[str, list[int]]  # the members of each process group that it is in


@dataclass(frozen=True)
class ReplicaReport:
    """A replica's answer to the API's poll."""

    name: str
    identity: str  # of the model and the release: during a redeploy, replicas may differ in it
    endpoint: Endpoint
    max_length: int
    ranks: list[RankInfo]
    stats: EngineStats
    failure: str | None
    status: CoreStatus
