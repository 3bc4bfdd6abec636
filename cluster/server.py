"""Starts the router, the ranks and the API on a running Ray, and sees them through to the end."""

import asyncio
import logging
import signal
import tempfile
import time
from pathlib import Path
from typing import Any

import ray
from ray import serve

from ..configs.engine import EngineConfig
from ..configs.errors import OutriderError
from .actors import RouterActor, outcome
from .api.deployment import ApiDeployment
from .embedded import stop_signals
from .wire import Endpoints

logger = logging.getLogger(__name__)

DRAIN_SECONDS = 60
_ANSWER_SECONDS = 5
_FLUSH_SECONDS = 0.5  # for the last chunks to pass through the proxy


def run_server(config: EngineConfig, num_threads: int) -> None:
    """Returns after Ctrl-C, or after SIGTERM and a drain. Raises if an actor fails."""
    with tempfile.TemporaryDirectory(prefix="outrider-") as folder:
        api, router = _start(config, Endpoints.inside(Path(folder)), num_threads)
        asyncio.run(_supervise(api, router, _url(config)))


def _start(config: EngineConfig, endpoints: Endpoints, num_threads: int) -> tuple[Any, Any]:
    # Serve would announce an address of its own, before ours can generate.
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    router = RouterActor.remote()  # type: ignore[attr-defined]
    loading = router.load.remote(config, num_threads)
    quiet: Any = {"log_level": "WARNING", "enable_access_log": False}
    address = {"host": config.settings.host, "port": config.settings.port}
    try:
        serve.start(http_options=address, logging_config=quiet)  # while the weights load
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1]
        raise OutriderError(f"cannot listen at {_url(config)}: {cause}") from None
    app = ApiDeployment.bind(config, endpoints, router)  # type: ignore[attr-defined]
    api = serve.run(app, name="outrider", logging_config=quiet)
    layout = outcome(loading, "the router")
    outcome(router.start.remote(config, layout, endpoints), "the router")
    logger.info(
        "%s on %s in %s, %s, KV for %d tokens",
        config.model_name,
        config.device,
        config.dtype,
        f"EAGLE3 with {config.menu}" if config.menu.largest.depth else "no speculation",
        layout.capacity.num_pages * config.settings.page_size,
    )
    return api, router


async def _supervise(api: Any, router: Any, url: str) -> None:
    signals: list[int] = []
    for number in stop_signals():
        signal.signal(number, lambda number, _: signals.append(number))
    loops = [router.run.remote(), router.watch.remote()]
    await api.wait_until_open.remote()
    logger.info("Outrider is ready at %s", url)

    async def check_loops() -> None:
        for ended in ray.wait(loops, timeout=0)[0]:
            outcome(ended, "the router")
        await asyncio.sleep(0.25)

    reason = "the server is shutting down"
    try:
        while not signals:
            await check_loops()
        if signals == [signal.SIGTERM]:
            logger.info("Finishing open requests; a second signal ends them at once")
        deadline = time.monotonic() + DRAIN_SECONDS
        while signals == [signal.SIGTERM] and time.monotonic() < deadline:
            if not await _ask(api.refuse_new_requests.remote()):
                break
            await check_loops()
    except OutriderError as error:
        reason = str(error).partition("\n")[0]
        raise
    finally:
        await _ask(api.fail_open_requests.remote(reason))
        await asyncio.sleep(_FLUSH_SECONDS)


async def _ask(call: Any) -> Any:
    """None if the API is gone."""
    try:
        return await asyncio.wait_for(call, _ANSWER_SECONDS)
    except (TimeoutError, ray.exceptions.RayError, serve.exceptions.RayServeException):
        return None


def _url(config: EngineConfig) -> str:
    host = config.settings.host
    return f"http://{f'[{host}]' if ':' in host else host}:{config.settings.port}"
