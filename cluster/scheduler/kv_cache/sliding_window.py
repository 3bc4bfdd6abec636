"""The KV pages of sliding-window layers, of which a request holds only those in its window.

They are allocated a prefill chunk at a time, and freed as committed tokens move the window. They
are cached under the same hashes as the other layers' pages, but a hit needs only the last window.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from outrider.cluster.scheduler.config import SchedulerConfig
from outrider.cluster.scheduler.kv_cache.group import CacheGroup, CacheHit
from outrider.cluster.scheduler.kv_cache.page_pool import PagePool
from outrider.cluster.scheduler.request import RunningRequest, SequenceState
from outrider.workers.messages import NewPages


@dataclass(slots=True)
class _Window:
    start: int  # the index of `pages[0]` in the sequence
    pages: list[int]

    @property
    def end(self) -> int:
        return self.start + len(self.pages)


class SlidingWindowGroup(CacheGroup):
    def __init__(self, config: SchedulerConfig, pool: PagePool) -> None:
        super().__init__(config, pool)
        assert config.window
        self._window_size = config.window
        self.windows: dict[RunningRequest, _Window] = {}

    def match(self, hashes: Sequence[bytes]) -> CacheHit:
        num_pages = first_cached = 0
        for end, page_hash in enumerate(hashes, 1):
            if not self.pool.is_cached(page_hash):
                first_cached = end
            if first_cached <= self._first_page(end * self.config.page_size):
                num_pages = end
        window = hashes[self._first_page(num_pages * self.config.page_size) : num_pages]
        return CacheHit(num_pages, window)

    def can_admit(self, sequence: SequenceState, hit: CacheHit, headroom: int) -> bool:
        config = self.config
        chunk_end = hit.num_pages * config.page_size + config.chunked_prefill_size
        num_pages = config.pages_for(min(chunk_end, len(sequence.tokens)) + config.max_lookahead)
        return self.pool.has_room(hit.hashes, num_pages - hit.num_pages + headroom)

    def admit(self, request: RunningRequest, hit: CacheHit) -> None:
        start, pages = hit.num_pages - len(hit.hashes), self.pool.acquire(hit.hashes)
        self.windows[request] = _Window(start, list(pages))
        if pages:
            self.new_pages.append(NewPages(request.row, start, pages))

    def can_grow(self, request: RunningRequest, num_slots: int) -> bool:
        num_missing = self.config.pages_for(num_slots) - self.windows[request].end
        return num_missing <= self.pool.num_available

    def grow(self, request: RunningRequest, num_slots: int) -> None:
        window = self.windows[request]
        if (num_missing := self.config.pages_for(num_slots) - window.end) > 0:
            pages = self.pool.allocate(num_missing)
            self.new_pages.append(NewPages(request.row, window.end, pages))
            window.pages += pages

    def commit(self, request: RunningRequest, full_pages: range, num_tokens: int) -> None:
        """Also frees the pages that have left the window."""
        window, hashes = self.windows[request], request.sequence.page_hashes
        for index in full_pages:
            self.pool.prefix_cache.insert(window.pages[index - window.start], hashes[index])
        if count := self._first_page(num_tokens) - window.start:
            self.pool.release(window.pages[:count])
            del window.pages[:count]
            window.start += count

    def free(self, request: RunningRequest) -> None:
        self.pool.release(self.windows.pop(request).pages)

    def _first_page(self, position: int) -> int:
        """The first page that a token at `position` attends to."""
        return max(position - self._window_size + 1, 0) // self.config.page_size
