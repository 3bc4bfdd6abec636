"""Finds the replicas, reads their outputs, and notices when one fails."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Protocol

from outrider.cluster.ipc.messages import EngineCoreOutputs
from outrider.cluster.ipc.stats import ReplicaReport
from outrider.cluster.routing.replica_pool import ReplicaClient, ReplicaPool
from outrider.configs.errors import OutriderError

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1

FetchReports = Callable[[], Awaitable[list[ReplicaReport]]]


class ReplicaListener(Protocol):
    async def catch_up(self, replica: ReplicaClient) -> None: ...
    def process_outputs(self, message: EngineCoreOutputs) -> None: ...
    def fail_over(self, replica: ReplicaClient, reason: str) -> None: ...
    def dispatch_waiting(self) -> None: ...


class ReplicaWatcher:
    def __init__(
        self, pool: ReplicaPool, fetch_reports: FetchReports, listener: ReplicaListener
    ) -> None:
        self._pool, self._fetch_reports, self._listener = pool, fetch_reports, listener

    async def poll_forever(self) -> None:
        while True:
            try:
                with contextlib.suppress(OutriderError):  # the last reports stand
                    await self.poll()
                self._listener.dispatch_waiting()
            except Exception:  # without this loop, no replacement replica would ever be found
                logger.exception("Polling the replicas has failed, and will be tried again")
            await asyncio.sleep(_POLL_SECONDS if self._pool.replicas else _POLL_SECONDS / 4)

    async def poll(self) -> None:
        """Fetches the replicas' reports, connects to new replicas and drops dead ones."""
        new, dead = self._pool.update(await self._fetch_reports())
        for replica in new:
            replica.tasks = [asyncio.create_task(run(replica)) for run in (self._read, self._watch)]
        for replica in dead:
            self._listener.fail_over(replica, replica.report.failure or "the engine core died")

    async def _read(self, replica: ReplicaClient) -> None:
        try:
            while True:
                self._listener.process_outputs(await replica.recv())
        except Exception as error:
            self._listener.fail_over(replica, f"the API lost the engine core: {error!r}")

    async def _watch(self, replica: ReplicaClient) -> None:
        while await replica.next_connection_state():
            await self._listener.catch_up(replica)
            self._pool.mark_connected(replica)
            self._listener.dispatch_waiting()
        reason = "the engine core died, perhaps for lack of memory, or hangs"
        self._listener.fail_over(replica, reason)
