"""The operator's routes: health, metrics, server info, control calls and the chat page."""

import asyncio
import contextlib
from pathlib import Path

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from outrider.cluster.api.http.body import Json
from outrider.cluster.api.profiling import profiling_routes
from outrider.cluster.api.state import ApiState
from outrider.cluster.ipc.stats import PageCounts, RankInfo, ReplicaReport, add_up
from outrider.cluster.metrics.prometheus import MetricsCollector, build_info
from outrider.cluster.routing.client import UnavailableError
from outrider.cluster.routing.control import call_every_rank
from outrider.configs.cache_kind import CacheKind
from outrider.configs.checkpoint.hub import read_json
from outrider.configs.sampling_params import SamplingParams
from outrider.workers.control import FlushCache

_PAGE_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)
PROCESS_GROUPS = ("world", "attention", "mlp", "peers", "features", "trees")  # in `/server_info`


def admin_routes(api: ApiState) -> APIRouter:
    routes, config, client = APIRouter(), api.config, api.client
    html = (Path(__file__).parent / "page.html").read_text(encoding="utf-8")
    checkpoint = read_json(config.folder / "config.json") | config.settings.hf_overrides
    build, timeout = build_info(), config.watchdog_timeout
    routes.include_router(profiling_routes(api))

    def weight_version() -> str:
        return client.weights.version.name if client.weights else config.settings.weight_version

    @routes.get("/", response_class=HTMLResponse)
    async def page() -> Response:
        return HTMLResponse(html, headers={"Content-Security-Policy": _PAGE_POLICY})

    @routes.get("/health")
    async def health() -> Response:
        client.check_ready()
        return Response()

    @routes.get("/health_generate")
    async def health_generate() -> Response:
        client.check_ready()
        # Open requests prove as much, and a probe would queue behind them or behind a pause.
        is_held = client.weights and (client.weights.is_paused or client.weights.is_sleeping)
        if client.num_open_requests or is_held:
            return Response()
        probe = api.input_processor.process([0], SamplingParams(max_new_tokens=1))
        try:
            async with asyncio.timeout(timeout):
                await api.generate([probe], in_metrics=False)
        except TimeoutError:
            raise UnavailableError(f"no token came in {timeout:g} s") from None
        return Response()

    @routes.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        with contextlib.suppress(UnavailableError):  # the last reports stand
            await client.watcher.poll()
        stats = {client.rank: client.stats}
        with contextlib.suppress(UnavailableError):
            stats |= await api.on_every_server(lambda each: (each.client.rank, each.client.stats))
        has_several, reports = config.num_api_servers > 1, client.pool.ready_reports()
        collector = MetricsCollector(stats, has_several, reports, config.model_name, build)
        text = generate_latest(collector)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @routes.get("/version")
    async def version() -> Json:
        return {"version": build["version"]}

    @routes.get("/flush_cache")
    @routes.post("/flush_cache")
    @routes.post("/reset_prefix_cache")
    async def flush_cache() -> Response:
        if client.refusal or not client.pool.connected:  # incomplete weights are no obstacle
            client.check_accepting()
        await call_every_rank(client.pool, FlushCache())
        return PlainTextResponse("Cache flushed.\n")

    @routes.get("/get_model_info", deprecated=True)
    @routes.get("/model_info")
    async def model_info() -> Json:
        return {
            "model_path": config.settings.model_path,
            "tokenizer_path": config.settings.tokenizer_path or config.settings.model_path,
            "weight_version": weight_version(),
            "is_generation": True,
            "model_type": checkpoint.get("model_type"),
            "architectures": checkpoint.get("architectures"),
            "preferred_sampling_params": config.sampling_defaults or None,
            "has_image_understanding": False,
            "has_audio_understanding": False,
        }

    @routes.get("/get_server_info", deprecated=True)
    @routes.get("/server_info")
    async def server_info() -> Json:
        await client.watcher.poll()
        reports = [r.report for _, r in sorted(client.pool.replicas.items()) if r.is_listed]
        if not reports:
            raise UnavailableError("no replica is ready")
        totals, shape = _totals(reports), reports[0].stats.shape
        return config.effective_settings() | {
            "max_total_tokens": totals["pages"]["total"] * config.settings.page_size,
            "weight_version": weight_version(),
            "max_request_tokens": client.pool.max_length,
            **totals,
            "tree_shape": [shape.depth, shape.topk, shape.size],
            "replicas": [_replica(report) for report in reports],
            "ranks": [_rank(rank, report.name) for report in reports for rank in report.ranks],
        }

    return routes


# The keys below are public, so they are written out: renaming a field must not change one.


def _totals(reports: list[ReplicaReport]) -> Json:
    stats = [report.stats for report in reports]
    counts = add_up([each.counts for each in stats])
    return {
        "pages": _pages([each.pages[CacheKind.FULL] for each in stats]),
        "window_pages": _pages([each.pages[CacheKind.SLIDING_WINDOW] for each in stats]),
        "recurrent_states": _pages([each.pages[CacheKind.RECURRENT] for each in stats]),
        "host_pages": _pages([each.host_pages for each in stats]),
        "requests": {"running": counts.num_running, "waiting": counts.num_waiting},
        "num_steps": sum(each.num_steps for each in stats),
        "num_preemptions": counts.num_preemptions,
        "num_output_tokens": counts.num_output_tokens,
        "num_verify_steps": counts.num_verify_steps,
        "num_verified_tokens": counts.num_verified_tokens,
    }


def _replica(report: ReplicaReport) -> Json:
    training = report.stats.draft_training
    learned = {"online_training": training.as_json()} if training else {}
    return {"name": report.name} | _totals([report]) | learned


def _pages(counts: list[PageCounts]) -> Json:
    pages = add_up(counts)
    return {"total": pages.total, "free": pages.free, "cached": pages.cached, "held": pages.held}


def _rank(rank: RankInfo, replica: str) -> Json:
    return {
        "role": rank.role,
        "rank": rank.rank,
        "attention_group": rank.attention_group,
        "node": rank.node,
        "pid": rank.pid,
        "device": rank.device,
        "weight_bytes": rank.weight_bytes,
        "groups": {name: rank.groups[name] for name in PROCESS_GROUPS if name in rank.groups},
        "replica": replica,
    }
