"""What the routes share."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from ...configs.engine import EngineConfig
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

    async def open(self, make: Callable[[Intake], list[Completion]]) -> list[Completion]:
        """Tokenizes and checks in a thread, so that a long prompt does not stall the streams."""
        completions = await asyncio.to_thread(make, self.intake)
        self.client.check_available()  # while the status code can still say so
        return completions
