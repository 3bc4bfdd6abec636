"""Failover and quarantine: which replica each request runs on. The policy does no I/O.

When a replica fails, its requests resume on another with the tokens that they have. One of them
may have caused the failure, and nothing tells which. So a request that was running at two failures
in a row is a suspect. Suspects are tested one at a time on a replica set aside as the quarantine:
one that runs some steps there is cleared, and one that makes it fail while alone is given up.
Several API servers take turns at that, and keep their requests off each other's quarantine.
"""

import time
from collections import Counter
from collections.abc import Collection, Iterable

from outrider.cluster.routing.other_servers import OtherServers, RoutingUpdate
from outrider.cluster.routing.replica_pool import ReplicaClient, ReplicaPool
from outrider.cluster.routing.request import OutputCollector, RoutedRequest

_FAILOVERS_TO_SUSPECT = 2
_STEPS_TO_CLEAR = 8  # one would not do: the last prefill chunk gives a token before any tree runs
# Each choice is sent with its own prompt, so a large batch goes out in turns, between other work.
_BYTES_PER_TURN = 2**20


class FailoverPolicy:
    """Sets `replica` on the requests. The caller sends those that were given one."""

    def __init__(
        self, pool: ReplicaPool, requests: Collection[RoutedRequest], others: OtherServers
    ) -> None:
        self._pool, self._others = pool, others
        self._requests = requests  # a live view of all that are unfinished, oldest first
        self._quarantine: ReplicaClient | None = None  # takes only suspects, while any is left
        self._under_test: RoutedRequest | None = None
        self._test_start = 0.0
        self.has_backlog = False  # whether some requests wait only for their next turn

    def assign(self, requests: Iterable[RoutedRequest]) -> list[RoutedRequest]:
        """Balances requests over the replicas outside quarantine. Returns those that got one."""
        loads = self._loads_outside_quarantine()
        assigned: list[RoutedRequest] = []
        num_bytes: Counter[OutputCollector] = Counter()
        for request in requests if loads else ():
            if num_bytes[request.collector] >= _BYTES_PER_TURN:
                self.has_backlog = True
                continue
            num_bytes[request.collector] += request.state.request.num_bytes
            request.replica = self._pool.choose(request.state.request, loads)
            loads[request.replica] += 1
            assigned.append(request)
        return assigned

    def assign_waiting(self) -> list[RoutedRequest]:
        """Gives a replica to every waiting request that may have one now, and returns those."""
        self.has_backlog = False
        waiting = [request for request in self._requests if not request.replica]
        suspects = [] if self._under_test else self._test_next(filter(_is_suspect, waiting))
        return suspects + self.assign(request for request in waiting if not _is_suspect(request))

    def after_step(self) -> list[RoutedRequest]:
        """Moves on from a suspect that is cleared or has ended. Returns the newly assigned."""
        if self._under_test and _is_cleared(self._under_test):
            self._under_test.num_failovers, self._under_test = 0, None
        return self.assign_waiting() if self._quarantine and not self._under_test else []

    def forget(self, request: RoutedRequest) -> None:
        if request is self._under_test:
            self._under_test = None

    def fail_over(self, replica: ReplicaClient) -> list[RoutedRequest]:
        """Makes a failed replica's requests wait for another. Returns those to give up instead."""
        lost = [request for request in self._requests if request.replica is replica]
        # If none had started, one may have made the engine core fail as it was queued.
        for request in [request for request in lost if request.has_started] or lost:
            request.num_failovers = 1 if _is_cleared(request) else request.num_failovers + 1
        for request in lost:
            # Replicas that start and never give it a token do not put its deadline off.
            if not request.has_failed_over or request.num_steps_since_failover:
                request.waiting_since = time.monotonic()
            request.num_steps_at_failover = request.state.num_steps
            request.replica, request.has_started, request.has_failed_over = None, False, True
        if replica is not self._quarantine:
            return []
        suspect, self._quarantine, self._under_test = self._under_test, None, None
        was_shared = self._others.have_used(replica.report.name, since=self._test_start)
        if not suspect or lost != [suspect] or was_shared:
            return []
        for request in self._requests:  # the cause is found, so the other suspects are released
            request.num_failovers = min(request.num_failovers, _FAILOVERS_TO_SUSPECT - 1)
        # Its other choices and prompts would likely do the same, at two restarts each.
        return [request for request in self._requests if request.collector is suspect.collector]

    def take_update(self) -> RoutingUpdate:
        loads = Counter(r.replica.report.name for r in self._requests if r.replica)
        return RoutingUpdate(
            len(self._requests),
            dict(loads),
            any(map(_is_suspect, self._requests)),
            self._quarantine.report.name if self._quarantine else None,
            self._pool.affinity.take_new_routes(),
        )

    def _test_next(self, suspects: Iterable[RoutedRequest]) -> list[RoutedRequest]:
        """Quarantines the first suspect where it can harm none but those tested before it."""
        suspect, loads = next(iter(suspects), None), self._loads()
        usable = [r for r, load in loads.items() if r is self._quarantine or not load]
        if not (suspect and usable) or (self._others.test_first and not self._quarantine):
            self._quarantine = None
            return []
        self._quarantine = suspect.replica = min(usable, key=lambda r: (-loads[r], r.report.name))
        self._under_test, self._test_start = suspect, time.monotonic()
        return [suspect]

    def _loads(self) -> dict[ReplicaClient, int]:
        """The number of unfinished requests on each replica that is ready."""
        counts = Counter(request.replica for request in self._requests)
        return {r: counts[r] + self._others.load(r.report.name) for r in self._pool.ready}

    def _loads_outside_quarantine(self) -> dict[ReplicaClient, int]:
        loads, taken = self._loads(), self._others.quarantines
        if self._others.have_suspects and not (taken or self._quarantine):
            # Another server is about to take the first idle replica, and cannot say so in time.
            taken = set(sorted(r.report.name for r, load in loads.items() if not load)[:1])
        return {
            replica: load
            for replica, load in loads.items()
            if replica is not self._quarantine and replica.report.name not in taken
        }


def _is_suspect(request: RoutedRequest) -> bool:
    return request.num_failovers >= _FAILOVERS_TO_SUSPECT


def _is_cleared(request: RoutedRequest) -> bool:
    return request.num_steps_since_failover >= _STEPS_TO_CLEAR
