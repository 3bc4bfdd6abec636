"""Starts the router, the ranks and the API on a running Ray, and sees them through to the end."""

import logging
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray import serve

from ..configs.engine import EngineConfig
from ..configs.errors import OutriderError
from .actors import RouterActor, outcome
from .api.deployment import ApiDeployment
from .wire import Endpoints

logger = logging.getLogger(__name__)

DRAIN_SECONDS = 60
_FAREWELL_SECONDS = 2  # for open streams to be told why they end


def run_server(config: EngineConfig, num_threads: int) -> None:
    """Returns after Ctrl-C, or after SIGTERM and a drain. Raises if an actor fails."""
    signals: list[int] = []
    # Until there are requests to drain, SIGTERM means the same as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="outrider-") as folder:
        api, router = _start(config, Endpoints.inside(Path(folder)), num_threads)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: signals.append(number))
        loops = [router.run.remote(), router.watch.remote()]
        logger.info("Outrider is ready at %s", _url(config))

        reason = "the server is shutting down"
        try:
            _supervise(loops, until=lambda: bool(signals))
            if signals == [signal.SIGTERM]:
                logger.info("Finishing open requests; a second signal ends them at once")
                deadline = time.monotonic() + DRAIN_SECONDS
                _supervise(loops, lambda: _is_drained(api) or len(signals) > 1, deadline)
        except OutriderError as error:
            reason = str(error).partition("\n")[0]
            raise
        finally:
            _close(api, reason)


def _start(config: EngineConfig, endpoints: Endpoints, num_threads: int) -> tuple[Any, Any]:
    router = RouterActor.remote()  # type: ignore[attr-defined]
    starting = router.start.remote(config, endpoints, num_threads)
    quiet: Any = {"log_level": "WARNING", "enable_access_log": False}
    address = {"host": config.settings.host, "port": config.settings.port}
    serve.start(http_options=address, logging_config=quiet)  # while the weights load
    layout = outcome(starting, "the router")
    logger.info(
        "%s on %s in %s, %s, KV for %d tokens",
        config.model_name,
        config.device,
        config.dtype,
        f"EAGLE3 at {config.shape}" if config.shape.depth else "no speculation",
        layout.capacity.num_pages * config.settings.page_size,
    )
    app = ApiDeployment.bind(config, layout, endpoints, router)  # type: ignore[attr-defined]
    return serve.run(app, name="outrider", logging_config=quiet), router


def _supervise(loops: list[Any], until: Callable[[], bool], deadline: float = float("inf")) -> None:
    while not until() and time.monotonic() < deadline:
        for ended in ray.wait(loops, timeout=0.1)[0]:
            outcome(ended, "the router")


def _is_drained(api: Any) -> bool:
    return api.refuse_new_requests.remote().result() == 0


def _close(api: Any, reason: str) -> None:
    try:
        api.fail_open_requests.remote(reason).result(timeout_s=_FAREWELL_SECONDS)
    except (TimeoutError, ray.exceptions.RayError):
        return
    time.sleep(0.3)  # the last chunks are still on their way through the proxy


def _url(config: EngineConfig) -> str:
    host = config.settings.host
    return f"http://{f'[{host}]' if ':' in host else host}:{config.settings.port}"
