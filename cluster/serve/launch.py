"""`outrider serve` on a connected Ray: deploys the application, and drains it on a signal."""

import asyncio
import contextlib
import logging
import re
import signal
import time
from collections.abc import Iterator
from typing import Any

import ray
from ray import serve

from outrider.cluster.ipc.transport import host_and_port
from outrider.cluster.routing.client import UnavailableError
from outrider.cluster.serve.api_group import broadcast
from outrider.cluster.serve.app import build_app
from outrider.cluster.serve.bootstrap.env import WorkerEnv
from outrider.cluster.serve.bootstrap.processes import DRAIN_SECONDS, record_signals
from outrider.cluster.serve.bootstrap.ray_errors import without_traceback
from outrider.cluster.serve.placement import device_shortfall
from outrider.cluster.serve.ray_internals import (
    ADDRESS_OPTIONS,
    START_FAILURE_TEXT,
    extend_proxy_timeout,
    running_serve_address,
)
from outrider.configs.engine import EngineConfig
from outrider.configs.errors import ConfigError, OutriderError, as_flag
from outrider.workers.start_up_log import phase

logger = logging.getLogger(__name__)

_APP_NAME = "outrider"
_POLL_SECONDS = 5
_FLUSH_SECONDS = 0.5  # for the last chunks to leave
_SERVE_ERRORS = (
    RuntimeError,
    TimeoutError,
    ray.exceptions.RayError,
    serve.exceptions.RayServeException,
)
_QUIET: Any = {"log_level": "WARNING", "enable_access_log": False}


def run_server(config: EngineConfig, worker_env: WorkerEnv) -> None:
    """Serves until Ctrl-C, or until SIGTERM and a drain."""
    # Serve would log that the application is ready before it can generate.
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    if shortfall := device_shortfall(config):
        if not config.settings.ray_address:
            raise ConfigError(shortfall)
        logger.warning("Waiting up to %g s, since %s", config.settings.dist_timeout, shortfall)
    extend_proxy_timeout(config.settings.dist_timeout)
    # One event loop for both steps, since Serve ties a handle to the loop that first uses it.
    with _serve_instance(config), asyncio.Runner() as runner:
        try:
            with phase("Starting the API server and the replicas"):
                app = build_app(config, worker_env)
                api = serve.run(app, name=_APP_NAME, logging_config=_QUIET)
                num_pages = runner.run(_wait_until_ready(api, config))
        except _SERVE_ERRORS as error:
            raise OutriderError(_start_failure() or without_traceback(error)) from None
        runner.run(_supervise(api, config, num_pages))


@contextlib.contextmanager
def _serve_instance(config: EngineConfig) -> Iterator[None]:
    """Starts Serve unless it runs. On the user's cluster, exit removes only what we added."""
    address = config.settings.model_dump(include=ADDRESS_OPTIONS)
    if running := running_serve_address():
        if _APP_NAME in serve.status().applications:
            raise ConfigError(f"this cluster already has a Serve application named {_APP_NAME}")
        if address != running:
            flags = " ".join(f"{as_flag(name)} {value}" for name, value in running.items() if value)
            tls = "" if running["ssl_certfile"] else ", and no --ssl-certfile"
            raise ConfigError(
                f"Serve is running on this cluster, and keeps its address: give {flags}{tls}"
            )
    try:
        try:
            if not running:
                with phase("Starting Ray Serve"):
                    proxy = "HeadOnly" if config.is_behind_proxy else "Disabled"
                    serve.start(proxy, address, logging_config=_QUIET)
        except _SERVE_ERRORS as error:
            cause = without_traceback(error)
            raise OutriderError(f"Ray Serve could not start at {_url(config)}: {cause}") from None
        yield
    finally:
        if config.settings.ray_address:
            if running or serve.status().applications.keys() - {_APP_NAME}:
                serve.delete(_APP_NAME)
            else:
                serve.shutdown()


def _start_failure() -> str | None:
    """Why a replica could not start. Serve keeps a traceback, which only the debug log shows."""
    error_class = rf"{re.escape(OutriderError.__module__)}\.\w+: "
    application = serve.status().applications.get(_APP_NAME)
    for deployment in application.deployments.values() if application else ():
        if deployment.status == "DEPLOY_FAILED" or START_FAILURE_TEXT in deployment.message:
            logger.debug("%s", deployment.message)
            return without_traceback(re.split(error_class, deployment.message)[-1])
    return None


async def _wait_until_ready(api: Any, config: EngineConfig) -> int:
    num_pages = api.broadcast("wait_until_ready", config.topology.min_replicas)
    return max(await num_pages.results_async())


async def _supervise(api: Any, config: EngineConfig, num_pages: int) -> None:
    signals = record_signals()
    logger.info("%s, KV for %d tokens", _summary(config), num_pages * config.settings.page_size)
    logger.info("Outrider is ready at %s", _url(config))
    watcher = asyncio.create_task(_log_start_failures())
    while not signals:
        await asyncio.sleep(0.25)
    watcher.cancel()
    if signals == [signal.SIGTERM]:
        logger.info("Finishing open requests; a second signal ends them at once")
    deadline = time.monotonic() + DRAIN_SECONDS
    while signals == [signal.SIGTERM] and time.monotonic() < deadline:
        if not any(await _call_api(api, "refuse_new_requests")):
            break
        await asyncio.sleep(0.25)
    await _call_api(api, "fail_open_requests", "the server is shutting down")
    await asyncio.sleep(_FLUSH_SECONDS)
    await _call_api(api, "flush_traces")


async def _log_start_failures() -> None:
    """Logs why a replacement replica cannot start, since Serve retries it silently."""
    last = None
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        with contextlib.suppress(*_SERVE_ERRORS):
            if (cause := await asyncio.to_thread(_start_failure)) and cause != last:
                logger.warning("A replica could not start, and will be tried again: %s", cause)
            last = cause


async def _call_api(api: Any, method: str, *arguments: object) -> list[Any]:
    """Returns the result of each API server that is still there."""
    try:
        answers = await broadcast(api, "an API server", method, *arguments)
    except UnavailableError:
        return []
    return [answer for answer in answers if not isinstance(answer, BaseException)]


def _summary(config: EngineConfig) -> str:
    topology, tree_shapes, draft = config.topology, config.tree_shapes, config.draft
    parts = [
        f"{config.model_name} on {config.device} in {config.dtype}",
        topology.tp_size > 1 and f"TP {topology.tp_size}",
        topology.attn_dp_size > 1 and f"{topology.attn_dp_size} attention groups",
        topology.min_replicas > 1 and f"{topology.min_replicas} replicas",
        config.num_api_servers > 1 and f"{config.num_api_servers} API servers",
        f"{draft.algorithm} with {tree_shapes}"
        if draft and tree_shapes.largest.depth
        else "no speculation",
        topology.has_dedicated_draft and "on dedicated ranks",
    ]
    return ", ".join(part for part in parts if part)


def _url(config: EngineConfig) -> str:
    scheme = "https" if config.settings.ssl_certfile else "http"
    return f"{scheme}://{host_and_port(config.settings.host, config.settings.port)}"
