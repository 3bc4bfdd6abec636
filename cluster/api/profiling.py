"""`/start_profile` and `/stop_profile`: torch's profiler, on every rank of every replica."""

from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import ConfigDict, Field

from outrider.cluster.api.http.body import Body, Json
from outrider.cluster.api.state import ApiState
from outrider.cluster.routing.control import call_every_rank
from outrider.configs.errors import RequestError
from outrider.workers.control import StartProfile, StopProfile


class ProfileBody(Body):
    model_config = ConfigDict(extra="ignore")  # benchmark clients post a whole completion request

    num_steps: int | None = Field(default=None, ge=1, lt=2**31)
    with_stack: bool = False
    record_shapes: bool = False
    # SGLang's, which would be misleading to ignore.
    output_dir: Any = None
    start_step: None = None
    profile_by_stage: Literal[False] = False


def profiling_routes(api: ApiState) -> APIRouter:
    routes, client, folder = APIRouter(), api.client, api.config.settings.torch_profiler_dir

    @routes.post("/start_profile", openapi_extra=ProfileBody.openapi())
    async def start_profile(request: Request) -> Response:
        if not folder:
            raise RequestError("profiling is off: start the server with --torch-profiler-dir")
        body = await ProfileBody.read_optional(request)
        if body.output_dir not in (None, folder):
            raise RequestError("output_dir cannot be chosen: traces go to --torch-profiler-dir")
        client.check_ready()
        command = StartProfile(folder, body.num_steps, body.with_stack, body.record_shapes)
        await call_every_rank(client.pool, command)
        return PlainTextResponse("Profiling.\n")

    @routes.post("/stop_profile")
    async def stop_profile() -> Json:
        traces = [path for path in await call_every_rank(client.pool, StopProfile()) if path]
        if not traces:
            raise RequestError("no profile is running")
        return {"traces": traces}

    return routes
