"""Every private name of Ray's that Outrider imports. None has a public equivalent.

They are why pyproject.toml pins Ray's minor version. If one is gone, this import fails.
bootstrap/head.py also passes `ray.init` a private argument, and Ray refuses unknown ones.
"""

# ruff: noqa: F401
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray._private import parameter, services, worker
from ray._private.parameter import RayParams
from ray._private.services import start_ray_process
from ray._private.state import available_resources_per_node
from ray._private.worker import print_to_stdstream, print_worker_logs
from ray.serve._private import api as serve_api
from ray.serve._private import client as serve_client
from ray.serve._private import replica as serve_replica
from ray.serve._private.constants import HTTP_PROXY_TIMEOUT
from ray.serve._private.replica import MessageQueue, add_port_to_grpc_server
from ray.serve.context import _get_global_client

# The only sign, in a deployment's status, of a replica that could not start and is being retried.
START_FAILURE_TEXT = "failed to start"
ADDRESS_OPTIONS = {"host", "port", "ssl_certfile", "ssl_keyfile"}  # Serve's, and our flags too


def running_serve_address() -> dict[str, object] | None:
    """The `ADDRESS_OPTIONS` of the cluster's Serve proxy, or None if Serve is not running."""
    client = _get_global_client(raise_if_no_controller_running=False)
    return client.http_config.model_dump(include=ADDRESS_OPTIONS) if client else None


def give_raylets_their_agents_port() -> None:
    """Ray tells only the agent its listening port, so the raylet would wait to hear it back."""

    def start(command: list[str], process_type: str, *others: Any, **options: Any) -> Any:
        port = re.search(r"--listen-port=(\d+)", " ".join(command))
        if process_type == "raylet" and port:
            command = [*command, f"--dashboard_agent_listen_port={port[1]}"]
        return start_ray_process(command, process_type, *others, **options)

    vars(services)["start_ray_process"] = start


@contextmanager
def node_parameters(**parameters: Any) -> Iterator[None]:
    """Within it, `ray.init` starts a node with parameters that only `ray start` has flags for."""
    # These win: `ray.init` passes None for one of them.
    vars(parameter)["RayParams"] = lambda **given: RayParams(**given | parameters)
    try:
        yield
    finally:
        vars(parameter)["RayParams"] = RayParams


def extend_proxy_timeout(seconds: float) -> None:
    """Lets `serve.start` and `serve.run` wait so long for the proxy. Serve's limit is fixed."""
    for module in (serve_api, serve_client):
        vars(module)["HTTP_PROXY_TIMEOUT"] = max(seconds, HTTP_PROXY_TIMEOUT)


def replace_log_printer(printer: Callable[[dict[str, Any], bool], None]) -> None:
    """Replaces the function by which a driver prints other processes' output, and Ray's errors."""
    vars(worker)["print_to_stdstream"] = printer


def without_size_limit(handle: Any) -> Any:
    """A deployment's handle that makes Ray calls, since gRPC carries at most 4 MiB."""
    return handle.options(_by_reference=True)


def proxy_router(app: Any) -> Any:
    """The route table of Serve's proxy, from the ASGI app that the first middleware wraps."""
    return app._app.proxy_router
