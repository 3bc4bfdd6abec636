"""The interface of a cache group: the pages that the layers of one `CacheKind` share.

A prefix is named by its page hashes, and lengths that are called `num_pages` count those.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from outrider.cluster.scheduler.config import SchedulerConfig
from outrider.cluster.scheduler.kv_cache.page_pool import PagePool
from outrider.cluster.scheduler.request import RunningRequest, SequenceState
from outrider.workers.messages import NewPages


class CacheHit(NamedTuple):
    """A prefix that a group can resume from."""

    num_pages: int
    hashes: Sequence[bytes]  # of the cached pages that resuming needs, up to the prefix's end


class CacheGroup(ABC):
    def __init__(self, config: SchedulerConfig, pool: PagePool) -> None:
        self.config, self.pool = config, pool
        self.new_pages: list[NewPages] = []  # updates to the ranks' page table, not yet sent

    @abstractmethod
    def match(self, hashes: Sequence[bytes]) -> CacheHit:
        """The longest prefix of `hashes` that this group can resume from."""

    @abstractmethod
    def can_admit(self, sequence: SequenceState, hit: CacheHit, headroom: int) -> bool:
        """Whether the sequence can start, and leave `headroom` pages for others to grow into."""

    @abstractmethod
    def admit(self, request: RunningRequest, hit: CacheHit) -> None:
        """Takes the pages of its cache hit, and any that it needs to start."""

    @abstractmethod
    def can_grow(self, request: RunningRequest, num_slots: int) -> bool: ...

    @abstractmethod
    def grow(self, request: RunningRequest, num_slots: int) -> None:
        """Makes room for the request's first `num_slots` tokens."""

    @abstractmethod
    def commit(self, request: RunningRequest, full_pages: range, num_tokens: int) -> None:
        """Its first `num_tokens` tokens are final, and `full_pages` may now be cached."""

    @abstractmethod
    def free(self, request: RunningRequest) -> None: ...
