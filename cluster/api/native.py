"""SGLang's routes: `/generate`, and the server's state."""

from dataclasses import astuple
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from ..completion import as_batch
from ..router import STALL_SECONDS
from .client import UnavailableError
from .responses import event_stream
from .schemas import GenerateBody
from .service import Service


def native_routes(service: Service) -> APIRouter:
    routes = APIRouter()

    @routes.post("/generate")
    async def generate(request: Request) -> Response:
        body = GenerateBody.parse(await request.body())
        prompts, is_batch = as_batch(body.text, body.input_ids)
        completions = await service.open(
            len(prompts), lambda intake: intake.open_many(prompts, body.sampling_params)
        )

        def events(index: int, _: str) -> list[dict[str, Any]]:
            # As in SGLang, each holds everything so far.
            return [completions[index].to_dict() | ({"index": index} if is_batch else {})]

        if body.stream:
            return event_stream(service.client.stream(completions), events)
        await service.client.finish(completions)
        results = [completion.to_dict() for completion in completions]
        return JSONResponse(results if is_batch else results[0])

    @routes.get("/health")
    async def health() -> Response:
        service.client.check_available()
        if (await service.router_status()).is_stalled:
            raise UnavailableError(f"no step has finished for {STALL_SECONDS} s")
        return Response()

    @routes.get("/server_info")
    async def server_info() -> dict[str, Any]:
        status = await service.router_status()
        return service.config.effective_settings() | {
            "max_total_tokens": status.pages.total * service.config.settings.page_size,
            "max_request_tokens": service.intake.max_length,
            "pages": status.pages._asdict(),
            "requests": {"running": status.num_running, "waiting": status.num_waiting},
            "num_steps": status.num_steps,
            "num_preemptions": status.num_preemptions,
            "num_output_tokens": status.num_output_tokens,
            "num_verify_steps": status.num_verify_steps,
            "tree_shape": astuple(status.shape),
            "ranks": service.ranks,
        }

    return routes
