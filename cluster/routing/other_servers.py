"""What an API server knows of the others' requests, so that together they route as one would.

Each tells the others of its changes ten times a second. No request waits for that.
"""

import math
import time
from typing import NamedTuple

from outrider.cluster.routing.prefix_affinity import Route

_SILENT_SECONDS = 5  # after which a server counts as dead


class RoutingUpdate(NamedTuple):
    num_requests: int
    loads: dict[str, int]  # by replica
    has_suspects: bool
    quarantine: str | None
    new_routes: list[Route[str]]


class OtherServers:
    def __init__(self, own_rank: int = 0) -> None:
        self._own_rank = own_rank
        self._updates: dict[int, RoutingUpdate] = {}  # the latest, by rank
        self._heard_at: dict[int, float] = {}
        self._used_at: dict[str, float] = {}  # by replica

    def receive(self, rank: int, update: RoutingUpdate) -> None:
        self._updates[rank], self._heard_at[rank] = update, (now := time.monotonic())
        self._used_at |= {name: now for name, load in update.loads.items() if load}

    def forget_silent(self) -> None:
        cutoff = time.monotonic() - _SILENT_SECONDS
        self._updates = {r: u for r, u in self._updates.items() if self._heard_at[r] > cutoff}

    @property
    def num_requests(self) -> int:
        return sum(update.num_requests for update in self._updates.values())

    @property
    def has_earlier(self) -> bool:
        return any(rank < self._own_rank for rank in self._updates)

    def load(self, replica: str) -> int:
        return sum(update.loads.get(replica, 0) for update in self._updates.values())

    def have_used(self, replica: str, since: float) -> bool:
        return self._used_at.get(replica, -math.inf) >= since

    @property
    def quarantines(self) -> set[str]:
        return {update.quarantine for update in self._updates.values() if update.quarantine}

    @property
    def have_suspects(self) -> bool:
        return any(update.has_suspects for update in self._updates.values())

    @property
    def test_first(self) -> bool:
        """One server tests its suspects at a time: the one that has begun, or the lowest rank."""
        earlier = (u for rank, u in self._updates.items() if rank < self._own_rank)
        return bool(self.quarantines) or any(update.has_suspects for update in earlier)
