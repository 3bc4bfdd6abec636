"""The KV cache manager: gives requests their pages, from the prefix cache where it can.

It does everything for all of the model's cache groups at once, so the scheduler knows none of them.
"""

from collections.abc import Callable, Iterable, Iterator

from outrider.cluster.ipc.stats import PageCounts
from outrider.cluster.scheduler.config import SchedulerConfig
from outrider.cluster.scheduler.kv_cache.full_attention import FullAttentionGroup
from outrider.cluster.scheduler.kv_cache.group import CacheGroup, CacheHit
from outrider.cluster.scheduler.kv_cache.page_pool import PagePool
from outrider.cluster.scheduler.kv_cache.prefix_cache import further_page_hashes
from outrider.cluster.scheduler.kv_cache.recurrent import RecurrentGroup
from outrider.cluster.scheduler.kv_cache.sliding_window import SlidingWindowGroup
from outrider.cluster.scheduler.request import RunningRequest, SequenceState
from outrider.configs.cache_kind import CacheKind
from outrider.workers.messages import HostCopies, NewPages

_GROUPS: dict[CacheKind, Callable[[SchedulerConfig, PagePool], CacheGroup]] = {
    CacheKind.FULL: FullAttentionGroup,
    CacheKind.SLIDING_WINDOW: SlidingWindowGroup,
    CacheKind.RECURRENT: RecurrentGroup,
}
_NO_PAGES = range(0)


class KVCacheManager:
    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        self.groups = {
            kind: _GROUPS[kind](config, PagePool(num_pages, config.num_host_pages.get(kind, 0)))
            for kind, num_pages in config.num_pages.items()
        }
        self.host = self.groups[CacheKind.FULL].pool.host  # of the pages that the drafter shares

    def counts(self, kind: CacheKind) -> PageCounts:
        return self.groups[kind].pool.counts() if kind in self.groups else PageCounts()

    def admit(self, sequence: SequenceState, row: int, headroom: int) -> RunningRequest | None:
        """Starts a sequence, unless a group would have fewer than `headroom` pages left."""
        page_size = self._config.page_size
        if self._config.enable_prefix_cache:
            sequence.page_hashes += self._further_hashes(sequence)
        hits, num_hit, num_seen = self._match(sequence)
        if not all(group.can_admit(sequence, hit, headroom) for group, hit in hits.items()):
            return None
        lengths = (len(sequence.tokens), num_hit * page_size)
        request = RunningRequest(sequence, row, *lengths, num_hit, num_seen * page_size)
        for group, hit in hits.items():
            group.admit(request, hit)
        return request

    def has_all_but(self, sequence: SequenceState, num_tokens: int) -> bool:
        """Whether the prefix cache leaves at most `num_tokens` of a sequence to compute.

        It is asked of every waiting request in a step, so most are ruled out by one look-up.
        """
        num_pages = self._config.pages_for(len(sequence.tokens) - num_tokens)
        if num_pages <= 0:
            return True
        hashes, is_cached = sequence.page_hashes, self.groups[CacheKind.FULL].pool.is_cached
        further = self._further_hashes(sequence)
        while len(hashes) < num_pages:  # it hashes no further than the first miss
            if (hashes and not is_cached(hashes[-1])) or not (page_hash := next(further, None)):
                return False
            hashes.append(page_hash)
        if not is_cached(hashes[num_pages - 1]):
            return False
        hashes += further
        return self._match(sequence)[1] >= num_pages

    def allocate(self, request: RunningRequest, num_slots: int) -> bool:
        """Grows a request to `num_slots`. False, with nothing taken, if a pool is too full."""
        if num_slots <= request.num_slots:
            return True  # as in most steps
        num_slots = self._config.pages_for(num_slots) * self._config.page_size
        for group in self.groups.values():
            if not group.can_grow(request, num_slots):
                return False
        for group in self.groups.values():
            group.grow(request, num_slots)
        request.num_slots = num_slots
        return True

    def commit(self, request: RunningRequest, num_tokens: int) -> range:
        """Caches the pages that `num_tokens` tokens of final KV fill, and returns their indices."""
        config, sequence, full_pages = self._config, request.sequence, _NO_PAGES
        num_full = num_tokens // config.page_size
        if num_full > request.num_cached_pages and config.enable_prefix_cache and request.may_cache:
            sequence.page_hashes += self._further_hashes(sequence)
            full_pages = range(request.num_cached_pages, num_full)
            request.num_cached_pages = num_full
        for group in self.groups.values():
            group.commit(request, full_pages, num_tokens)
        return full_pages

    def free(self, request: RunningRequest) -> None:
        for group in self.groups.values():
            group.free(request)

    def flush(self, running: Iterable[RunningRequest]) -> None:
        for request in running:
            request.may_cache = False
        for group in self.groups.values():
            group.pool.flush()

    def take_new_pages(self) -> dict[CacheKind, list[NewPages]]:
        """The updates to the ranks' page tables since the last call."""
        updates = {kind: group.new_pages for kind, group in self.groups.items() if group.new_pages}
        for kind in updates:
            self.groups[kind].new_pages = []
        return updates

    def take_host_copies(self) -> dict[CacheKind, HostCopies]:
        hosts = ((kind, self.groups[kind].pool.host) for kind in self._config.num_host_pages)
        return {k: h.take_copies() for k, h in hosts if h.copies.offloads or h.copies.loads}

    def _further_hashes(self, sequence: SequenceState) -> Iterator[bytes]:
        page_size, salt = self._config.page_size, sequence.request.cache_salt
        return further_page_hashes(sequence.page_hashes, sequence.tokens, page_size, salt)

    def _match(self, sequence: SequenceState) -> tuple[dict[CacheGroup, CacheHit], int, int]:
        """The hits for the longest prefix that all groups have, its length, and any group's best.

        A group that can resume from one length may be unable to from a shorter one, so it repeats.
        """
        hashes = sequence.page_hashes[: sequence.max_cached_tokens // self._config.page_size]
        hits = {group: group.match(hashes) for group in self.groups.values()}
        num_seen = max(hit.num_pages for hit in hits.values())
        while True:
            num_hit = min(hit.num_pages for hit in hits.values())
            if not (longer := [group for group, hit in hits.items() if hit.num_pages > num_hit]):
                return hits, num_hit, num_seen
            hits |= {group: group.match(hashes[:num_hit]) for group in longer}
