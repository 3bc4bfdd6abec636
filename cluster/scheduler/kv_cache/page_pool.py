"""The page allocator: reference counts, a free list, and LRU eviction from the prefix cache.

It hands out page numbers, and knows neither the tensors behind them nor the requests. A cached
page is asked for by its hash, since an evicted one may come back from host memory as another page.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from outrider.cluster.ipc.stats import PageCounts
from outrider.cluster.scheduler.kv_cache.host_cache import HostCache
from outrider.cluster.scheduler.kv_cache.prefix_cache import PrefixCache
from outrider.workers.messages import SCRATCH_PAGE


class PagePool:
    def __init__(self, num_pages: int, num_host_pages: int = 0) -> None:
        self.prefix_cache, self.host = PrefixCache(), HostCache(num_host_pages)
        self._num_pages = num_pages
        self._num_touched = 0  # pages past these are free, and need no list
        self._free: list[int] = []
        self._ref_counts: dict[int, int] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def num_available(self) -> int:
        return self._num_pages - len(self._ref_counts)

    def counts(self) -> PageCounts:
        num_free = len(self._free) + self._num_pages - self._num_touched
        return PageCounts(self._num_pages, num_free, len(self._evictable), len(self._ref_counts))

    def is_cached(self, page_hash: bytes) -> bool:
        return page_hash in self.prefix_cache.page_by_hash or page_hash in self.host

    def has_room(self, cached: Iterable[bytes], num_new: int) -> bool:
        """Whether it can `acquire` the cached pages, and then `allocate` so many more."""
        pages = map(self.prefix_cache.page_by_hash.get, cached)
        return sum(page not in self._ref_counts for page in pages) + num_new <= self.num_available

    def acquire(self, cached: Sequence[bytes]) -> list[int]:
        on_device, on_host = self.prefix_cache.page_by_hash, []
        for page_hash in cached:
            if (page := on_device.get(page_hash)) is None:
                on_host.append(page_hash)
            else:
                self._evictable.pop(page, None)
                self._ref_counts[page] = self._ref_counts.get(page, 0) + 1
        self.host.hold(on_host)
        for page_hash, page in zip(on_host, self.allocate(len(on_host)), strict=True):
            self.host.load(page_hash, page)
            self.prefix_cache.insert(page, page_hash)
        return [on_device[page_hash] for page_hash in cached]

    def allocate(self, count: int) -> list[int]:
        assert count <= self.num_available
        pages = [self._take() for _ in range(count)]
        self._ref_counts.update(dict.fromkeys(pages, 1))
        return pages

    def release(self, pages: Sequence[int], evict_first: bool = False) -> None:
        # Last page first, so that a prefix outlives what extends it.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page] == 0:
                del self._ref_counts[page]
                if page in self.prefix_cache.hash_by_page:
                    self._evictable[page] = None
                    if evict_first:
                        self._evictable.move_to_end(page, last=False)
                else:
                    self._free.append(page)

    def touch(self, cached: Iterable[int]) -> None:
        """Makes cached pages that no request holds the most recently used."""
        for page in cached:
            self._evictable.move_to_end(page)

    def discard(self, page: int, page_hash: bytes) -> None:
        """Frees a cached page, unless it is held or has been reused."""
        if page in self._evictable and self.prefix_cache.hash_by_page[page] == page_hash:
            del self._evictable[page]
            self.prefix_cache.remove(page)
            self._free.append(page)

    def flush(self) -> None:
        """Empties the prefix cache. Pages that are held stay with their requests."""
        self._free += self._evictable
        self._evictable.clear()
        self.prefix_cache = PrefixCache()
        self.host.flush()

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        if self._num_touched < self._num_pages:
            self._num_touched += 1
            return SCRATCH_PAGE + self._num_touched
        page, _ = self._evictable.popitem(last=False)
        self.host.offload(page, self.prefix_cache.hash_by_page[page])
        self.prefix_cache.remove(page)
        return page
