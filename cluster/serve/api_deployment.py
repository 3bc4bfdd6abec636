"""The HTTP API as a Ray Serve deployment."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI

from outrider.cluster.api.app import create_app
from outrider.cluster.api.http.server import serve_http
from outrider.cluster.api.state import ApiState
from outrider.cluster.frontend.input_processor import InputProcessor
from outrider.cluster.frontend.tokenizer import Tokenizer
from outrider.cluster.ipc.stats import ReplicaReport
from outrider.cluster.metrics.log_format import configure_logging
from outrider.cluster.metrics.request_stats import RequestStats
from outrider.cluster.metrics.stats_logger import log_stats_forever
from outrider.cluster.routing.client import EngineClient
from outrider.cluster.routing.replica_pool import ReplicaPool
from outrider.cluster.routing.weight_manager import WeightManager
from outrider.cluster.serve.api_group import ApiGroup, broadcast
from outrider.cluster.serve.bootstrap.env import WorkerEnv, apply_worker_env
from outrider.cluster.serve.grpc_port import check_replica_port, patch_replica_port
from outrider.cluster.serve.reply_batches import patch_reply_batches
from outrider.configs.cache_kind import CacheKind
from outrider.configs.engine import EngineConfig, localize

if TYPE_CHECKING:
    from outrider.cluster.metrics.tracing import Tracer

_CONNECT_SECONDS = 3
_NUM_THREADS = 64  # so that requests whose grammars are slow leave some for the others


class ApiDeployment:
    _tracer: "Tracer | None" = None

    async def __init__(  # type: ignore[misc]
        self, config: EngineConfig, worker_env: WorkerEnv, replicas: Any
    ) -> None:
        """Starts while the ranks load, and refuses requests until a replica is ready."""
        patch_replica_port()
        patch_reply_batches()
        apply_worker_env(worker_env.variables)
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_NUM_THREADS))
        settings, self._replicas = config.settings, replicas  # the `Router` deployment's handle
        self._group = group = ApiGroup() if config.num_api_servers > 1 else None
        rank, process = (group.rank, f"api {group.rank}") if group else (0, "api")
        configure_logging(process, settings.log_level, settings.log_format)
        pool = ReplicaPool(config.identity, config.context_length, is_shared=bool(group))
        if settings.otlp_traces_endpoint:
            from outrider.cluster.metrics.tracing import Tracer

            self._tracer = Tracer(settings.otlp_traces_endpoint, config.model_name)
        stats = RequestStats(settings.log_requests, self._tracer)
        self._client = client = EngineClient(
            pool,
            self._fetch_reports,
            stats,
            settings.recovery_timeout,
            rank,
            config.is_behind_proxy,
            WeightManager(pool, settings.weight_version)
            if settings.enable_weight_updates
            else None,
        )
        config = localize(config, with_weights=False)
        input_processor = InputProcessor(config, Tokenizer.of(config), pool, rank)
        call_others = group.call_others if group else None
        self._state = ApiState(config, input_processor, client, call_others)
        self._app = create_app(self._state)
        self._tasks = [
            asyncio.create_task(client.watcher.poll_forever()),
            asyncio.create_task(log_stats_forever(self._reports_to_log)),
        ]
        if group:
            self._tasks.append(asyncio.create_task(group.share_routing_forever(client)))
        # In a redeploy, traffic comes as soon as this returns.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.wait_until_ready(), _CONNECT_SECONDS)
        # The old API serves the old model until then: for good, if the new one never loads.
        while pool.sees_other_models and not pool.ready:
            await asyncio.sleep(0.25)
        if not config.is_behind_proxy:
            self._tasks.append(serve_http(self._app, settings))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def call(self, caller: str, function: Callable[[ApiState], object]) -> list[object]:
        """Another API server's call. Serve's broadcast reaches the caller too."""
        return [function(self._state)] if self._group and caller != self._group.name else []

    async def check_health(self) -> None:
        check_replica_port()

    async def wait_until_ready(self, num_replicas: int = 1) -> int:
        """Waits until so many replicas are ready, and returns their number of KV pages."""
        while len(reports := self._client.pool.ready_reports()) < num_replicas:
            await asyncio.sleep(0.05)
        return sum(report.stats.pages[CacheKind.FULL].total for report in reports)

    async def refuse_new_requests(self) -> int:
        """Starts draining, and returns how many requests are still open."""
        self._client.refusal = "the server is shutting down"
        return self._client.num_open_requests

    async def fail_open_requests(self, reason: str) -> None:
        self._client.fail_open_requests(reason)

    async def flush_traces(self) -> None:
        if self._tracer:
            await asyncio.to_thread(self._tracer.flush)

    async def __del__(self) -> None:
        """Serve calls it in a redeploy, after the last request."""
        await self.flush_traces()

    def _reports_to_log(self) -> list[ReplicaReport]:
        """All API servers have the same reports, so only the first logs them."""
        return [] if self._client.other_servers.has_earlier else self._client.pool.ready_reports()

    async def _fetch_reports(self) -> list[ReplicaReport]:
        answers = await broadcast(self._replicas, "an engine core", "report")
        return [answer for answer in answers if isinstance(answer, ReplicaReport)]
