"""The KV pages of full-attention layers, of which a request holds one for every page of tokens."""

from collections.abc import Sequence
from itertools import takewhile

from outrider.cluster.scheduler.kv_cache.group import CacheGroup, CacheHit
from outrider.cluster.scheduler.request import RunningRequest, SequenceState
from outrider.workers.messages import NewPages


class FullAttentionGroup(CacheGroup):
    """It takes a whole prompt's pages at once, so that a prefill never waits for them halfway."""

    def match(self, hashes: Sequence[bytes]) -> CacheHit:
        cached = list(takewhile(self.pool.is_cached, hashes))
        return CacheHit(len(cached), cached)

    def can_admit(self, sequence: SequenceState, hit: CacheHit, headroom: int) -> bool:
        num_new = self._pages_to_start(sequence) - hit.num_pages
        return self.pool.has_room(hit.hashes, num_new + headroom)

    def admit(self, request: RunningRequest, hit: CacheHit) -> None:
        num_new = self._pages_to_start(request.sequence) - hit.num_pages
        request.pages = self.pool.acquire(hit.hashes) + self.pool.allocate(num_new)
        self.new_pages.append(NewPages(request.row, 0, list(request.pages)))

    def can_grow(self, request: RunningRequest, num_slots: int) -> bool:
        return self.config.pages_for(num_slots) - len(request.pages) <= self.pool.num_available

    def grow(self, request: RunningRequest, num_slots: int) -> None:
        if (num_missing := self.config.pages_for(num_slots) - len(request.pages)) > 0:
            pages = self.pool.allocate(num_missing)
            self.new_pages.append(NewPages(request.row, len(request.pages), pages))
            request.pages += pages

    def commit(self, request: RunningRequest, full_pages: range, num_tokens: int) -> None:
        for index in full_pages:
            self.pool.prefix_cache.insert(request.pages[index], request.sequence.page_hashes[index])

    def free(self, request: RunningRequest) -> None:
        self.pool.release(request.pages)

    def _pages_to_start(self, sequence: SequenceState) -> int:
        return self.config.pages_for(len(sequence.tokens) + self.config.max_lookahead)
