"""A scheduler's limits, for one attention group."""

from dataclasses import dataclass, field

from outrider.configs.cache_kind import CacheKind
from outrider.configs.engine import EngineConfig
from outrider.workers.messages import Capacity


@dataclass(frozen=True)
class SchedulerConfig:
    num_pages: dict[CacheKind, int]  # of each cache group
    page_size: int
    max_running_requests: int
    chunked_prefill_size: int
    enable_prefix_cache: bool
    max_lookahead: int  # of any tree shape, since the shape may change between a prompt's chunks
    uses_microbatches: bool = False  # a dedicated draft works on one while the next is verified
    draft_can_fall_behind: bool = False  # it writes no KV in steps that do not speculate
    window: int | None = None  # of the sliding-window group
    snapshot_interval: int = 0  # a multiple of the page size, at which states may be cached
    num_host_pages: dict[CacheKind, int] = field(default_factory=dict)

    @classmethod
    def of(cls, config: EngineConfig, capacity: Capacity) -> "SchedulerConfig":
        return cls(
            capacity.num_pages,
            config.settings.page_size,
            config.max_running_requests,
            config.chunked_prefill_size,
            enable_prefix_cache=not config.settings.disable_radix_cache,
            max_lookahead=config.tree_shapes.lookahead,
            uses_microbatches=config.topology.has_dedicated_draft,
            draft_can_fall_behind=bool(config.draft and config.draft.can_fall_behind),
            window=config.window,
            snapshot_interval=config.page_size_of(CacheKind.RECURRENT),
            num_host_pages=capacity.num_host_pages,
        )

    def pages_for(self, num_slots: int) -> int:
        return -(-num_slots // self.page_size)
