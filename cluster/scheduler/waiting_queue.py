"""The requests that wait for their turn: the lowest `priority` first, and in order among equals."""

from bisect import insort
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import islice

from outrider.cluster.scheduler.request import SequenceState


class WaitingQueue:
    def __init__(self) -> None:
        self._sequences: dict[str, SequenceState] = {}  # by request id
        self._by_priority: dict[int, OrderedDict[SequenceState, None]] = {}
        self._priorities: list[int] = []  # its keys, sorted

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[SequenceState]:
        for priority in self._priorities:
            yield from self._by_priority[priority]

    def last_peers(self, sequence: SequenceState, count: int) -> list[SequenceState]:
        """Up to `count` of the last requests of its priority, in order and without itself."""
        last = islice(reversed(self._by_priority[sequence.request.priority]), count)
        return [other for other in last if other is not sequence][::-1]

    def add(self, sequence: SequenceState, goes_first: bool = False) -> None:
        """With `goes_first`, it goes ahead of the others of its priority."""
        priority = sequence.request.priority
        if priority not in self._by_priority:
            self._by_priority[priority] = OrderedDict()
            insort(self._priorities, priority)
        self._sequences[sequence.request.id] = sequence
        self._by_priority[priority][sequence] = None
        self._by_priority[priority].move_to_end(sequence, last=not goes_first)

    def extend(self, sequences: Iterable[SequenceState]) -> None:
        for sequence in sequences:
            self.add(sequence)

    def remove(self, request_id: str) -> None:
        """Does nothing if the request is not here."""
        if sequence := self._sequences.pop(request_id, None):
            priority = sequence.request.priority
            del self._by_priority[priority][sequence]
            if not self._by_priority[priority]:
                del self._by_priority[priority]
                self._priorities.remove(priority)
