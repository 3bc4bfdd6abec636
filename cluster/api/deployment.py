"""The API as a Ray Serve deployment."""

import asyncio
from dataclasses import asdict
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.serve._private import replica as serve_replica
from starlette.exceptions import HTTPException

from ...configs.engine import EngineConfig
from ...configs.errors import OutriderError
from ..actors import Layout
from ..completion import Intake
from ..router import Status
from ..tokenizer import Tokenizer
from ..wire import Endpoints
from .client import RouterClient, UnavailableError
from .native import native_routes
from .openai import openai_routes
from .responses import error_response
from .service import Service

# Serve's default of 5 would cap the batch. Waiting belongs in the scheduler's queue.
_MAX_OPEN_REQUESTS = 16_384


def _keep_replica_port_on_this_node() -> None:
    """Serve opens a replica's internal gRPC port on every interface, and has no setting for it."""
    add_port = getattr(serve_replica, "add_port_to_grpc_server", None)
    if add_port is not None:
        address = f"{ray.util.get_node_ip_address()}:0"
        serve_replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)


@serve.deployment(max_ongoing_requests=_MAX_OPEN_REQUESTS, ray_actor_options={"num_cpus": 0})
@serve.ingress()
class ApiDeployment:
    async def __init__(  # type: ignore[misc]
        self, config: EngineConfig, endpoints: Endpoints, router: Any
    ) -> None:
        """It starts while the ranks load, and refuses requests until they are ready."""
        _keep_replica_port_on_this_node()
        tokenizer = Tokenizer(config.folder, config.settings.trust_remote_code)
        intake = Intake(config, tokenizer, config.context_length)
        self._router = router
        self._service = Service(config, intake, RouterClient(endpoints), [], self._router_status)
        self._opening = asyncio.create_task(self._open())

    def __serve_build_asgi_app__(self) -> FastAPI:
        # FastAPI's documentation pages would make a browser load scripts from elsewhere.
        app = FastAPI(title="Outrider", docs_url=None, redoc_url=None)
        app.include_router(openai_routes(self._service))
        app.include_router(native_routes(self._service))
        for kind in (OutriderError, HTTPException):
            app.add_exception_handler(kind, error_response)
        return app

    async def wait_until_open(self) -> None:
        await self._opening

    async def _open(self) -> None:
        # It asks, and is not told, so that a replica that Serve restarts opens too.
        layout: Layout = await self._router.layout.remote()
        self._service.intake.max_length = layout.capacity.max_length
        self._service.ranks.extend(asdict(rank) for rank in layout.ranks)
        self._service.client.refusal = None

    async def refuse_new_requests(self) -> int:
        """Returns how many are still open."""
        self._service.client.refusal = "the server is shutting down"
        return self._service.client.num_open_requests

    async def fail_open_requests(self, reason: str) -> None:
        self._service.client.fail_open_requests(reason)

    async def _router_status(self) -> Status:
        try:
            return await self._router.status.remote()
        except ray.exceptions.RayError:
            raise UnavailableError("the router is not answering") from None
