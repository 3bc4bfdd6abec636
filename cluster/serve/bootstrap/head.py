"""Connects this process to Ray: the user's cluster, or a head node that it starts and removes."""

import contextlib
import logging
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from outrider.cluster.serve.bootstrap import processes
from outrider.cluster.serve.bootstrap.agent_ports import reserve_agent_ports
from outrider.cluster.serve.bootstrap.env import LOOPBACK, ray_node_env
from outrider.cluster.serve.bootstrap.ray_errors import explain_ray_errors, without_traceback
from outrider.cluster.serve.bootstrap.stop_notice import send_stop_notices
from outrider.cluster.serve.bootstrap.worker_node import (
    node_rank_resource,
    refuse_loopback,
    token_error,
    wait_for_head,
)
from outrider.configs.errors import ConfigError, OutriderError
from outrider.configs.settings import Settings, split_address
from outrider.workers.start_up_log import phase

_MAX_TEMP_PATH = 32  # Unix sockets go below it, and their paths are limited to 107 bytes


def ray_session(
    settings: Settings, num_gpus: int, num_cpus: int
) -> contextlib.AbstractContextManager[None]:
    """Stays connected for a `with` block. A head that we start offers these GPUs and CPUs."""
    assert "ray" not in sys.modules, "Ray reads its environment when it is imported"
    if settings.ray_address:
        return _attach(settings.ray_address, settings.dist_timeout)
    return _start_head(settings, num_gpus, num_cpus)


def _bind(host: str, port: int, remedy: str) -> socket.socket:
    """The socket does not listen, so another may bind the port too, and listen on it."""
    with contextlib.ExitStack() as on_error:
        try:
            holder = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
            on_error.enter_context(holder).setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind((host, port))
        except OSError as error:
            raise ConfigError(
                f"cannot listen on {host} port {port}: {error.strerror}; {remedy}"
            ) from None
        on_error.pop_all()
    return holder


def check_can_listen(host: str, port: int, remedy: str) -> str:
    """Raises unless the port can be bound. Returns the host's IP address."""
    with _bind(host, port, remedy) as probe:
        return probe.getsockname()[0]


@contextlib.contextmanager
def claim_port(host: str, port: int) -> Iterator[None]:
    """Keeps the port for the API servers, which listen on it only once the model has loaded.

    While it is bound, the kernel does not give it to one of Ray's many sockets. API servers share
    their port, so two Outriders that start together would still both get it. A second claim stops
    that, at any address, because 0.0.0.0 overlaps them all.
    """
    with _bind(host, port, "change --host or --port"), socket.socket(socket.AF_UNIX) as claim:
        try:
            claim.bind(f"\0outrider {port}")  # an abstract name, which leaves no file
        except OSError:
            raise ConfigError(f"another Outrider has port {port}; change --port") from None
        yield


@contextlib.contextmanager
def _attach(address: str, seconds: float) -> Iterator[None]:
    with phase(f"Connecting to the Ray cluster at {address}"):
        if address != "auto":
            wait_for_head(address, seconds)  # Ray would retry for many minutes
        import ray

        from outrider.cluster.serve.forwarded_logs import take_over_rays_logs

        take_over_rays_logs()
        try:
            ray.init(address, logging_level=logging.ERROR)
        except ray.exceptions.AuthenticationError:
            raise token_error(address) from None
        except Exception as error:  # Ray raises even the base class
            cause = without_traceback(error)
            raise ConfigError(f"cannot use the Ray cluster at {address}: {cause}") from None
    processes.interrupt_on_signals()  # Ray has replaced our handlers
    try:
        with explain_ray_errors():
            yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _start_head(settings: Settings, num_gpus: int, num_cpus: int) -> Iterator[None]:
    """Runs a Ray head node, on loopback unless --dist-init-addr is given."""
    address = LOOPBACK
    if settings.dist_init_addr:
        host, port = split_address(settings.dist_init_addr)
        address = check_can_listen(host, port, "--dist-init-addr must be node 0's own, and free")
        if settings.nnodes > 1:
            refuse_loopback(address, settings.dist_init_addr)
        os.environ["RAY_GCS_SERVER_PORT"] = str(port)
    os.environ.update(ray_node_env(address))
    if len(tempfile.gettempdir()) > _MAX_TEMP_PATH:
        tempfile.tempdir = os.environ["TMPDIR"] = "/tmp"
    with reserve_agent_ports(address) as agent_ports, _removing_head():
        with processes.stop_signals_blocked(), phase("Starting Ray"):
            _create_token_quietly()
            _init_head(address, num_gpus, num_cpus, agent_ports)
            processes.interrupt_on_signals()  # Ray has replaced our handlers
        with explain_ray_errors():
            try:
                _wait_for_nodes(settings)
                yield
            except KeyboardInterrupt:
                send_stop_notices()
                raise
            send_stop_notices()


def _create_token_quietly() -> None:
    """`ray.init` would create the token too, but its C++ code then writes a line into our log."""
    if not Path("~/.ray/auth_token").expanduser().exists():
        command = [sys.executable, "-m", "ray.scripts.scripts", "get-auth-token", "--generate"]
        subprocess.run(command, capture_output=True, check=False)  # `ray.init` reports a failure


def _init_head(address: str, num_gpus: int, num_cpus: int, agent_ports: dict[str, int]) -> None:
    import ray

    from outrider.cluster.serve.forwarded_logs import take_over_rays_logs
    from outrider.cluster.serve.ray_internals import give_raylets_their_agents_port, node_parameters

    take_over_rays_logs()
    give_raylets_their_agents_port()
    try:
        with node_parameters(**agent_ports):
            ray.init(
                address="local",
                _node_ip_address=address,
                num_cpus=num_cpus,
                num_gpus=num_gpus,
                resources={node_rank_resource(0): 1},
                include_dashboard=False,
                object_store_memory=processes.OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
            )
    except Exception as error:  # Ray raises even the base class
        raise OutriderError(f"Ray could not start: {without_traceback(error)}") from None


@contextlib.contextmanager
def _removing_head() -> Iterator[None]:
    import ray

    try:
        yield
    finally:
        # Listed first: once their parents are gone, Ray's workers are no longer our descendants.
        descendants = processes.descendants()
        # `ray.shutdown` disconnects at once, and then waits on processes that block its SIGTERM.
        killer = threading.Timer(1, processes.kill, [descendants])
        killer.start()
        ray.shutdown()
        killer.join()
        psutil.wait_procs(descendants, timeout=3)


def _wait_for_nodes(settings: Settings) -> None:
    import ray

    def missing_nodes() -> str:
        joined, ranks = ray.cluster_resources(), range(1, settings.nnodes)
        return ", ".join(str(n) for n in ranks if node_rank_resource(n) not in joined)

    deadline = time.monotonic() + settings.dist_timeout
    while missing := missing_nodes():
        who = f"--node-rank {missing}"
        with phase(f"Waiting for {who}, which needs what `ray get-auth-token` prints here"):
            while missing_nodes() == missing:
                if time.monotonic() > deadline:
                    raise ConfigError(
                        f"after --dist-timeout {settings.dist_timeout:g} s, {who} has not joined "
                        f"at {settings.dist_init_addr}: it needs this command and this node's "
                        "Ray token"
                    )
                time.sleep(0.5)
