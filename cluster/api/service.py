"""What the routes share."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from fastapi import HTTPException

from ...configs.engine import EngineConfig
from ...configs.errors import RequestError
from ..completion import Completion, Intake
from .client import RouterClient


@dataclass
class Service:
    config: EngineConfig
    intake: Intake
    client: RouterClient
    num_reserved: int = 0  # completions, of all open HTTP requests

    @property
    def max_length(self) -> int:
        """Of a request. A small KV pool lowers it."""
        lengths = (link.report.max_length for link in self.client.fleet.open_links)
        return min(lengths, default=self.config.context_length)

    async def open(
        self, count: int, make: Callable[[Intake], list[Completion]]
    ) -> list[Completion]:
        """Tokenizes and checks in a thread, so that a long prompt does not stall the streams."""
        self._reserve(count, num_replicas=len(self.client.check_available()))
        self.intake.max_length = self.max_length
        completions = await asyncio.to_thread(make, self.intake)
        self.client.check_available()  # while the status code can still say so
        return completions

    def _reserve(self, count: int, num_replicas: int) -> None:
        """Holds places in the queue until the calling HTTP request ends, in whatever way."""
        room = num_replicas * self.config.max_requests_a_replica
        room += self.config.settings.max_queued_requests
        if count > room:
            raise RequestError(f"this asks for {count} completions; the most is {room}")
        if count + self.num_reserved > room:
            raise HTTPException(429, "the queue is full; try again", {"Retry-After": "1"})

        def release(_: object) -> None:
            self.num_reserved -= count

        task = asyncio.current_task()
        assert task is not None
        self.num_reserved += count
        task.add_done_callback(release)
