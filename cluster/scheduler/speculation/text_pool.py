"""Recorded texts that wait to be used, within a part of the feature store."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from outrider.cluster.scheduler.kv_cache.page_pool import PagePool
from outrider.workers.messages import RecordedText


@dataclass(eq=False)
class PooledText:
    text: RecordedText
    pages: list[int]
    number: int  # of the requests that had started before its own
    num_uses: int = 0


class TextPool:
    """A page that texts share counts for each, so a reservation can always be allocated."""

    def __init__(self, store: PagePool, max_pages: int, max_texts: int) -> None:
        self._store, self._max_pages = store, max_pages
        self._free_pages, self._free_places = max_pages, max_texts
        # Both are ordered sets, oldest first.
        self._unused: dict[PooledText, None] = {}
        self._used: dict[PooledText, None] = {}
        self._num_pages = 0  # of those texts, without the reservations
        self._has_refused = False  # a text, since room was last freed
        self.num_added = 0
        self.is_pinned = False  # no text is evicted, because queued commands name them

    def __len__(self) -> int:
        return len(self._unused) + len(self._used)

    def __iter__(self) -> Iterator[PooledText]:
        return chain(self._used, self._unused)

    @property
    def is_half_full(self) -> bool:
        return 2 * self._num_pages >= self._max_pages

    def is_full(self, stale_before: int) -> bool:
        """A quick check, since a busy server's pool is full for nearly every request."""
        return self._has_refused and not self._next_evicted(stale_before)

    def reserve(self, num_pages: int, stale_before: int) -> bool:
        """Makes room for a text, at the cost of stale ones and then of used ones."""
        while num_pages > self._free_pages or not self._free_places:
            if not (victim := self._next_evicted(stale_before)):
                self._has_refused = True
                return False
            self.remove(victim)
        self._take_room(num_pages, 1)
        return True

    def cancel(self, num_pages: int) -> None:
        """Ends a reservation."""
        self._take_room(-num_pages, -1)

    def add(self, pooled: PooledText) -> None:
        """Takes over its pages, which must fit the reservation that has just ended."""
        self._take_room(len(pooled.pages), 1)
        self._num_pages += len(pooled.pages)
        self._unused[pooled] = None
        self.num_added += 1

    def use(self, pooled: PooledText) -> None:
        pooled.num_uses += 1
        self._used[pooled] = self._unused.pop(pooled, None)

    def remove(self, pooled: PooledText) -> None:
        del (self._used if pooled.num_uses else self._unused)[pooled]
        self._take_room(-len(pooled.pages), -1)
        self._num_pages -= len(pooled.pages)
        self._store.release(pooled.pages)

    def _next_evicted(self, stale_before: int) -> PooledText | None:
        if self.is_pinned:
            return None
        oldest = next(iter(self._unused), None)
        return oldest if oldest and oldest.number < stale_before else next(iter(self._used), None)

    def _take_room(self, num_pages: int, num_texts: int) -> None:
        self._has_refused = False
        self._free_pages -= num_pages
        self._free_places -= num_texts
