"""SGLang's routes: `/generate`, and the server's state."""

from dataclasses import astuple
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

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
        (completion,) = await service.open(
            lambda intake: [intake.open(body.prompt, body.sampling_params)]
        )
        if body.stream:
            # As in SGLang, each chunk holds everything so far.
            updates = service.client.stream([completion])
            return event_stream(updates, lambda _index, _text: [completion.to_dict()])
        await service.client.finish([completion])
        return JSONResponse(completion.to_dict())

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
