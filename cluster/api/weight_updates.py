"""The routes that RL frameworks call: SGLang's, and vLLM's names for pausing and sleep."""

import asyncio
from collections.abc import Awaitable
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Depends, Query, Request
from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from outrider.cluster.api.http.body import Body, Json
from outrider.cluster.api.state import ApiState
from outrider.cluster.routing.weight_manager import WeightManager
from outrider.configs.client_json import Items
from outrider.configs.errors import RequestError
from outrider.workers import control

_WAIT_POLL_SECONDS = 0.05

DType = Annotated[
    Literal["float32", "float16", "bfloat16", "float8_e4m3fn", "uint8", "int8", "int32", "int64"],
    BeforeValidator(lambda name: name.removeprefix("torch.") if isinstance(name, str) else name),
]
Shape = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(max_length=4)]
Name = Annotated[str, Field(pattern=r"^[^\x00]*$", min_length=1, max_length=4096)]


class PauseBody(Body):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class MemoryBody(Body):
    tags: Items[control.MemoryTag] | None = None


class GroupBody(Body):
    group_name: Name = "weight_update_group"


class JoinBody(GroupBody):
    master_address: Name
    master_port: int = Field(ge=1, le=65535)
    rank_offset: int = Field(ge=1, lt=2**20)
    world_size: int = Field(ge=2, lt=2**20)
    backend: Literal["nccl", "gloo"] = "nccl"


class SelectorBody(Body):
    selector: control.Selector = "all"


class UpdateBody(SelectorBody):
    model_config = ConfigDict(coerce_numbers_to_str=True)
    # The cache is always flushed, a pause always lasts, and graphs never need capturing again.
    ignored_fields = frozenset({"flush_cache", "keep_pause", "recapture_cuda_graph"})

    weight_version: Name | None = None
    abort_all_requests: bool = False
    load_format: Literal["auto", "safetensors"] | None = None


class DiskBody(UpdateBody):
    ignored_fields = UpdateBody.ignored_fields | {"is_async", "torch_empty_cache", "token_step"}

    model_path: Name


class BroadcastBody(UpdateBody, GroupBody):
    names: Items[Name]
    dtypes: Items[DType]
    shapes: Items[Shape]

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if not len(self.names) == len(self.dtypes) == len(self.shapes):
            raise ValueError("names, dtypes and shapes must be equally long")
        return self


class VersionBody(Body):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    new_version: Name
    abort_all_requests: bool = True


def weight_update_routes(api: ApiState) -> APIRouter:
    async def manager() -> WeightManager:
        if not api.client.weights:
            raise RequestError("this route is off: start the server with --enable-weight-updates")
        return api.client.weights

    routes, client = APIRouter(dependencies=[Depends(manager)]), api.client
    Weights = Annotated[WeightManager, Depends(manager)]

    async def pause(weights: WeightManager, mode: str) -> Json:
        await _done(weights.pause("in_place" if mode == "in_place" else "retract"))
        if mode == "abort":
            client.abort(None)
        return _success("Generation is paused.")

    async def update(weights: WeightManager, stage: control.Stage, body: UpdateBody) -> Json:
        if body.abort_all_requests:
            client.abort(None)
        await _done(weights.update(stage, body.weight_version))
        return _success(f"The weights are version {weights.version.name}.")

    @routes.post("/pause_generation", openapi_extra=PauseBody.openapi())
    async def pause_generation(request: Request, weights: Weights) -> Json:
        return await pause(weights, (await PauseBody.read_optional(request)).mode)

    async def wait_if_asked(weights: WeightManager, mode: str) -> None:
        if mode not in ("abort", "wait", "keep"):
            raise RequestError("mode must be abort, wait or keep")
        awaited = set(client.requests) if mode == "wait" else set()
        while not (weights.is_paused or weights.is_sleeping or awaited.isdisjoint(client.requests)):
            await asyncio.sleep(_WAIT_POLL_SECONDS)

    @routes.post("/pause")
    async def vllm_pause(weights: Weights, mode: str = "abort") -> Json:
        await wait_if_asked(weights, mode)
        return await pause(weights, mode)

    @routes.post("/continue_generation")
    @routes.post("/resume")
    async def continue_generation(weights: Weights) -> Json:
        await _done(weights.pause(None))
        return _success("Generation continues.")

    @routes.get("/is_paused")
    async def is_paused(weights: Weights) -> Json:
        return {"is_paused": weights.is_paused}

    @routes.post("/release_memory_occupation", openapi_extra=MemoryBody.openapi())
    async def release_memory(request: Request, weights: Weights) -> Json:
        tags = (await MemoryBody.read_optional(request)).tags
        await _done(weights.release_memory(control.memory_tags(tags)))
        return _success("The memory is released.")

    @routes.post("/resume_memory_occupation", openapi_extra=MemoryBody.openapi())
    async def resume_memory(request: Request, weights: Weights) -> Json:
        tags = (await MemoryBody.read_optional(request)).tags
        await _done(weights.resume_memory(control.memory_tags(tags)))
        return _success("The memory is resumed.")

    @routes.post("/sleep")
    async def sleep(weights: Weights, level: str = "1", mode: str = "abort") -> Json:
        if level not in ("1", "2"):
            raise RequestError("level must be 1 or 2. To keep the memory, use /pause")
        await wait_if_asked(weights, mode)
        await _done(weights.release_memory(control.MEMORY_TAGS))
        if mode == "abort":
            client.abort(None)
        return _success("The memory is released.")

    @routes.post("/wake_up")
    async def wake_up(weights: Weights, tags: Annotated[list[str] | None, Query()] = None) -> Json:
        if tags and "kv_cache" in tags:  # vLLM has no tag for graphs
            tags = [*tags, "cuda_graph"]
        await _done(weights.resume_memory(control.memory_tags(tags)))
        return _success("The memory is resumed.")

    @routes.get("/is_sleeping")
    async def is_sleeping(weights: Weights) -> Json:
        return {"is_sleeping": weights.is_sleeping}

    @routes.get("/get_world_size")
    async def world_size() -> Json:
        return {"world_size": len(client.pool.connected) * api.config.topology.world_size}

    @routes.post("/init_weights_update_group", openapi_extra=JoinBody.openapi())
    async def join_group(request: Request, weights: Weights) -> Json:
        body = await JoinBody.read(request)
        place = (body.master_address, body.master_port, body.rank_offset, body.world_size)
        command = control.JoinGroup(*place, body.group_name, body.backend)
        await _done(weights.join_group(command, api.config.topology.world_size))
        return _success(f"Joined the group {body.group_name}.")

    @routes.post("/destroy_weights_update_group", openapi_extra=GroupBody.openapi())
    async def leave_group(request: Request, weights: Weights) -> Json:
        body = await GroupBody.read_optional(request)
        await _done(weights.leave_group(body.group_name))
        return _success(f"Left the group {body.group_name}.")

    @routes.post("/begin_weight_update", openapi_extra=SelectorBody.openapi())
    async def begin(request: Request, weights: Weights) -> Json:
        await _done(weights.begin((await SelectorBody.read_optional(request)).selector))
        return _success("Nothing is served until /end_weight_update.")

    @routes.post("/end_weight_update")
    async def end(weights: Weights) -> Json:
        await _done(weights.end())
        return _success(f"The weights are version {weights.version.name}.")

    @routes.post("/update_weights_from_disk", openapi_extra=DiskBody.openapi())
    async def from_disk(request: Request, weights: Weights) -> Json:
        body = await DiskBody.read(request)
        return await update(weights, control.StageFolder(body.model_path, body.selector), body)

    @routes.post("/update_weights_from_distributed", openapi_extra=BroadcastBody.openapi())
    async def from_distributed(request: Request, weights: Weights) -> Json:
        body = await BroadcastBody.read(request)
        tensors = list(map(control.TensorSpec, body.names, body.dtypes, body.shapes))
        stage = control.StageBroadcast(body.group_name, tensors, body.selector)
        return await update(weights, stage, body)

    @routes.post("/update_weights_from_tensor", include_in_schema=False)
    async def from_tensor() -> Json:
        raise RequestError(
            "this route's tensors are pickles, which could run any code: "
            "use /update_weights_from_distributed, or Engine.update_weights_from_tensor"
        )

    @routes.post("/update_weight_version", openapi_extra=VersionBody.openapi())
    async def rename(request: Request, weights: Weights) -> Json:
        body = await VersionBody.read(request)
        if body.abort_all_requests:
            client.abort(None)
        await _done(weights.rename(body.new_version))
        return _success(f"The weights are version {weights.version.name}.")

    @routes.get("/get_weight_version")
    async def weight_version(weights: Weights) -> Json:
        return {"weight_version": weights.version.name}

    return routes


async def _done(operation: Awaitable[Any]) -> None:
    """A caller that disconnects must not leave an operation half done."""
    await asyncio.shield(operation)


def _success(message: str) -> Json:
    return {"success": True, "message": message}
