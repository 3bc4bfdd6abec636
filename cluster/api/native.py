"""SGLang's routes: `/generate`, and the server's state."""

from dataclasses import asdict, astuple
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from ..completion import as_batch
from ..coordinator import add_up
from ..reports import Report
from .fleet import UnavailableError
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
        links = service.client.check_available()
        # Asking anew takes an answer from each, and one silent router must not fail the others.
        known = [link.report for link in links] if len(links) > 1 else await reports()
        if all(report.is_stalled for report in known):
            seconds = service.config.settings.watchdog_timeout
            raise UnavailableError(f"no step has finished for {seconds:g} s")
        return Response()

    @routes.get("/server_info")
    async def server_info() -> dict[str, Any]:
        replicas = await reports()
        totals = _totals(replicas)
        return service.config.effective_settings() | {
            "max_total_tokens": totals["pages"]["total"] * service.config.settings.page_size,
            "max_request_tokens": service.max_length,
            **totals,
            "tree_shape": astuple(replicas[0].status.shape),
            "replicas": [{"name": report.name} | _totals([report]) for report in replicas],
            "ranks": [asdict(rank) | {"replica": r.name} for r in replicas for rank in r.ranks],
        }

    async def reports() -> list[Report]:
        if not (found := await service.client.fleet.refresh()):
            raise UnavailableError("no replica is ready")
        return sorted(found, key=lambda report: report.name)

    return routes


def _totals(reports: list[Report]) -> dict[str, Any]:
    statuses = [report.status for report in reports]
    counts = add_up([status.counts for status in statuses])._asdict()
    return {
        "pages": add_up([status.pages for status in statuses])._asdict(),
        "requests": {"running": counts.pop("num_running"), "waiting": counts.pop("num_waiting")},
        "num_steps": sum(status.num_steps for status in statuses),
        **counts,
    }
