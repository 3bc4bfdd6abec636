"""The state slots of recurrent layers: one live slot for each request, and cached snapshots.

A state serves only its exact length, so the prefix cache keeps snapshots where later requests are
likely to start. A hit copies one into the request's live slot. Snapshots are taken:

- near the end of the prompt, where the next turn starts if its history leaves the reasoning out;
- near the end of the answer, by taking one at every boundary and dropping the one before;
- where the prompt forks from one that was seen, as after a shared system prompt. A few slots are
  reserved for these, or a full batch would evict them;
- at a few even steps through the prompt, while over half of the slots are free.

The ranks write a snapshot in passing, so none costs a step. kernels/recurrent/state_slots.py has
the page table that tells them where.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from outrider.cluster.scheduler.config import SchedulerConfig
from outrider.cluster.scheduler.kv_cache.group import CacheGroup, CacheHit
from outrider.cluster.scheduler.kv_cache.page_pool import PagePool
from outrider.cluster.scheduler.request import RunningRequest, SequenceState
from outrider.configs.cache_kind import num_reserved_states
from outrider.workers.messages import SCRATCH_PAGE, NewPages

# A prompt ends with a few tokens that open the answer, which the next turn may not repeat.
_GENERATION_PROMPT_TOKENS = 8
_SPARE_SNAPSHOTS = 8  # in one prompt


class _Snapshot(Enum):
    FORK = auto()  # evicted only by other forks, while the reserved slots can hold it
    PROMPT_END = auto()
    ROLLING = auto()  # replaced by the request's next one
    SPARE = auto()  # evicted first


@dataclass(slots=True)
class _HeldSlots:
    live: int
    next_column: int  # of its page table row. Column i is the snapshot at i intervals
    pending: dict[int, tuple[int, _Snapshot]] = field(default_factory=dict)  # by column
    last_rolling: tuple[int, bytes] | None = None  # its slot and hash


class RecurrentGroup(CacheGroup):
    def __init__(self, config: SchedulerConfig, pool: PagePool) -> None:
        super().__init__(config, pool)
        self._interval = config.snapshot_interval
        self._stride = self._interval // config.page_size  # pages from one boundary to the next
        self.held: dict[RunningRequest, _HeldSlots] = {}
        self._num_reserved = num_reserved_states(pool.counts().total, config.enable_prefix_cache)
        self._forks: list[bytes] = []  # the hashes in the reserved slots, least recently used first

    def match(self, hashes: Sequence[bytes]) -> CacheHit:
        ends = range(len(hashes) // self._stride * self._stride, 0, -self._stride)
        hits = (CacheHit(n, [hashes[n - 1]]) for n in ends if self.pool.is_cached(hashes[n - 1]))
        return next(hits, CacheHit(0, []))

    def can_admit(self, sequence: SequenceState, hit: CacheHit, headroom: int) -> bool:
        has_room = len(self.held) + self._num_reserved < self.pool.counts().total
        return has_room and self._has_slot_beside_forks()  # a state never grows: no headroom

    def admit(self, request: RunningRequest, hit: CacheHit) -> None:
        if hit.hashes and hit.hashes[0] in self._forks:
            self._keep_fork(hit.hashes[0])
        cached = self.pool.prefix_cache.page_by_hash
        on_device = [cached[page_hash] for page_hash in hit.hashes if page_hash in cached]
        on_host = () if on_device else hit.hashes
        # The hit may be evicted at once, but its copy comes before any other use of its slot.
        self.pool.touch(on_device)
        self.pool.host.hold(on_host)
        live = self._take_slot()
        for page_hash in on_host:
            self.pool.host.load(page_hash, live)
        self.held[request] = _HeldSlots(live, hit.num_pages // self._stride + 1)
        self.new_pages.append(NewPages(request.row, 0, [live], *on_device))

    def can_grow(self, request: RunningRequest, num_slots: int) -> bool:
        return True  # a snapshot that finds no slot is skipped

    def grow(self, request: RunningRequest, num_slots: int) -> None:
        held = self.held[request]
        if columns := range(held.next_column, num_slots // self._interval + 1):
            slots = [self._reserve_snapshot(request, column) for column in columns]
            self.new_pages.append(NewPages(request.row, columns.start, slots))
            held.next_column = columns.stop

    def commit(self, request: RunningRequest, full_pages: range, num_tokens: int) -> None:
        held = self.held[request]
        if not held.pending:
            return
        for column in [column for column in held.pending if column * self._interval <= num_tokens]:
            slot, kind = held.pending.pop(column)
            if (last_page := column * self._stride - 1) in full_pages:  # unless it was flushed
                page_hash = request.sequence.page_hashes[last_page]
                self.pool.prefix_cache.insert(slot, page_hash)
                if kind is _Snapshot.FORK:
                    self._keep_fork(page_hash)
                if kind is _Snapshot.ROLLING:
                    if held.last_rolling:
                        self.pool.discard(*held.last_rolling)
                    held.last_rolling = (slot, page_hash)
            self.pool.release([slot], evict_first=kind is _Snapshot.SPARE)

    def free(self, request: RunningRequest) -> None:
        held = self.held.pop(request)
        self.pool.release([held.live, *(slot for slot, _ in held.pending.values())])

    def _reserve_snapshot(self, request: RunningRequest, column: int) -> int:
        if not (self.config.enable_prefix_cache and (kind := self._snapshot_at(request, column))):
            return SCRATCH_PAGE
        counts = self.pool.counts()
        if kind is _Snapshot.SPARE:
            has_room = 2 * counts.free > counts.total
        elif kind is _Snapshot.FORK:
            has_room = self.pool.num_available > 0
        else:
            has_room = self._has_slot_beside_forks()
        if not has_room:
            return SCRATCH_PAGE
        slot = self._take_slot()
        self.held[request].pending[column] = (slot, kind)
        return slot

    def _snapshot_at(self, request: RunningRequest, column: int) -> _Snapshot | None:
        prompt_length = len(request.sequence.request.prompt)
        prompt_end = (prompt_length - _GENERATION_PROMPT_TOKENS) // self._interval
        if column == request.num_seen_tokens // self._interval:
            return _Snapshot.FORK
        if column == prompt_end:
            return _Snapshot.PROMPT_END
        if column >= request.prefill_end // self._interval:
            return _Snapshot.ROLLING
        is_even_step = column < prompt_end and column % -(-prompt_end // _SPARE_SNAPSHOTS) == 0
        return _Snapshot.SPARE if is_even_step else None

    def _keep_fork(self, page_hash: bytes) -> None:
        self._forks = [*(other for other in self._forks if other != page_hash), page_hash]
        del self._forks[: max(len(self._forks) - self._num_reserved, 0)]

    def _fork_slots(self) -> list[int]:
        cached = self.pool.prefix_cache.page_by_hash
        return [cached[page_hash] for page_hash in self._forks if page_hash in cached]

    def _has_slot_beside_forks(self) -> bool:
        return self.pool.num_available > len(self._fork_slots())

    def _take_slot(self) -> int:
        self.pool.touch(self._fork_slots())  # so that any other snapshot is evicted first
        return self.pool.allocate(1)[0]
