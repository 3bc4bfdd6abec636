"""What the routes share."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from fastapi import HTTPException

from ...configs.engine import EngineConfig
from ...configs.errors import RequestError
from ..completion import Completion, Intake
from ..router import Status
from .client import RouterClient


@dataclass
class Service:
    config: EngineConfig
    intake: Intake
    client: RouterClient
    ranks: list[dict[str, Any]]
    router_status: Callable[[], Awaitable[Status]]
    num_reserved: int = 0  # completions, of all open HTTP requests

    async def open(
        self, count: int, make: Callable[[Intake], list[Completion]]
    ) -> list[Completion]:
        """Tokenizes and checks in a thread, so that a long prompt does not stall the streams."""
        self.client.check_available()  # until then, the intake lacks the pool's size
        self._reserve(count)
        completions = await asyncio.to_thread(make, self.intake)
        self.client.check_available()  # while the status code can still say so
        return completions

    def _reserve(self, count: int) -> None:
        """Holds places in the queue until the calling HTTP request ends, in whatever way."""
        room = self.config.max_running_requests + self.config.settings.max_queued_requests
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
