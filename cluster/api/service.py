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


@dataclass(frozen=True)
class Service:
    config: EngineConfig
    intake: Intake
    client: RouterClient
    ranks: list[dict[str, Any]]
    router_status: Callable[[], Awaitable[Status]]

    async def open(
        self, count: int, make: Callable[[Intake], list[Completion]]
    ) -> list[Completion]:
        """Tokenizes and checks in a thread, so that a long prompt does not stall the streams."""
        self._check_room(count)
        completions = await asyncio.to_thread(make, self.intake)
        self.client.check_available()  # while the status code can still say so
        return completions

    def _check_room(self, count: int) -> None:
        room = self.config.max_running_requests + self.config.settings.max_queued_requests
        if count > room:
            raise RequestError(f"this asks for {count} completions; the most is {room}")
        if count + self.client.num_unfinished > room:
            raise HTTPException(429, "the queue is full; try again", {"Retry-After": "1"})
