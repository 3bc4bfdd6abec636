"""Holds requests back while the ranks compile their grammars, so that no running request stalls.

A grammar goes to the ranks in a plan. They compile it in a thread, say so in a result, and
keep it until a plan says that its request has finished, or has made room for a more urgent one.
"""

from collections.abc import Container, Iterable

from outrider.cluster.scheduler.request import SequenceState
from outrider.cluster.scheduler.waiting_queue import WaitingQueue


class GrammarQueue:
    def __init__(self, capacity: int) -> None:
        """`capacity` is the most grammars that the ranks keep at once."""
        self._capacity = capacity
        self._backlog = WaitingQueue()  # over the capacity
        self._compiling: dict[str, SequenceState] = {}
        self._on_ranks: dict[str, SequenceState] = {}  # oldest first
        self._new: dict[str, str] = {}  # the next plan's grammars
        self._finished: list[str] = []  # the next plan's requests to forget

    def __len__(self) -> int:
        return len(self._backlog) + len(self._compiling)

    def add(self, sequence: SequenceState) -> None:
        self._backlog.add(sequence)
        self._fill()

    def make_room(self, priority: int, running: Container[str]) -> SequenceState | None:
        """If the ranks are full, moves a less urgent one, not running, back to the backlog."""
        if len(self._on_ranks) < self._capacity:
            return None
        idle = (each for id_, each in reversed(self._on_ranks.items()) if id_ not in running)
        last = max(idle, key=lambda each: each.request.priority, default=None)
        if last is None or last.request.priority <= priority:
            return None
        self._take_off_ranks(last.request.id)
        self._backlog.add(last, goes_first=True)
        return last

    def pop_compiled(self, request_ids: Iterable[str]) -> list[SequenceState]:
        return [self._compiling.pop(id_) for id_ in request_ids if id_ in self._compiling]

    def pop_compiling(self) -> list[SequenceState]:
        """Lets requests go early. The step that admits them then waits for their grammars."""
        return self.pop_compiled(list(self._compiling))

    def finish(self, request_id: str) -> None:
        """Takes every request that ends, wherever it is and whether or not it has a grammar."""
        self._backlog.remove(request_id)
        if request_id in self._on_ranks:
            self._take_off_ranks(request_id)
            self._fill()

    def take_updates(self) -> tuple[dict[str, str], list[str]]:
        """The new grammars by request id, and the finished requests, for a plan that is sent."""
        updates, self._new, self._finished = (self._new, self._finished), {}, []
        return updates

    def _take_off_ranks(self, request_id: str) -> None:
        del self._on_ranks[request_id]
        self._compiling.pop(request_id, None)
        if self._new.pop(request_id, None) is None:
            self._finished.append(request_id)

    def _fill(self) -> None:
        while self._backlog and len(self._on_ranks) < self._capacity:
            sequence = next(iter(self._backlog))
            request = sequence.request
            self._backlog.remove(request.id)
            self._compiling[request.id], self._new[request.id] = sequence, request.grammar
            self._on_ranks[request.id] = sequence
