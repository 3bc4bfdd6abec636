"""Calls between the replicas of the `Api` deployment, when there are several."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import DeploymentUnavailableError, RayServeException

from outrider.cluster.api.state import ApiState
from outrider.cluster.routing.client import EngineClient, UnavailableError
from outrider.cluster.routing.other_servers import RoutingUpdate
from outrider.cluster.serve.ray_internals import without_size_limit

T = TypeVar("T")

_TIMEOUT_SECONDS = 5
_UPDATE_SECONDS = 0.1
_HEARTBEAT_SECONDS = 1


async def broadcast(handle: Any, who: str, method: str, *arguments: object) -> list[Any]:
    """Each replica's answer, or its error. `who` names one in a message."""
    try:
        call = handle.broadcast(method, *arguments)
        return await call.results_async(timeout_s=_TIMEOUT_SECONDS, return_exceptions=True)
    except DeploymentUnavailableError:
        return []
    except TimeoutError:
        raise UnavailableError(f"{who} is not answering") from None
    except (RayError, RayServeException) as error:
        raise UnavailableError(f"Ray Serve cannot list the replicas: {error}") from None


class ApiGroup:
    def __init__(self) -> None:
        context = serve.get_replica_context()
        self.name, self.rank = context.replica_id.unique_id, context.rank.rank
        own = serve.get_deployment_handle(context.deployment, context.app_name)
        self._handle = without_size_limit(own)

    async def call_others(self, function: Callable[[ApiState], T]) -> list[T]:
        """A server that has died gives no value: its requests and its responses are gone."""
        answers = await broadcast(self._handle, "an API server", "call", self.name, function)
        return [value for answer in answers if isinstance(answer, list) for value in answer]

    async def share_routing_forever(self, client: EngineClient) -> None:
        last, last_time = None, 0.0
        while True:
            await asyncio.sleep(_UPDATE_SECONDS)
            update = client.take_routing_update()
            if update != last or time.monotonic() - last_time > _HEARTBEAT_SECONDS:
                last, last_time = update, time.monotonic()
                with contextlib.suppress(UnavailableError):
                    await self.call_others(partial(_receive_update, self.rank, update))


def _receive_update(rank: int, update: RoutingUpdate, api: ApiState) -> None:
    api.client.receive_routing_update(rank, update)
