"""The nodes other than the first: each joins node 0's Ray, and stays for as long as that lives."""

import ctypes
import ipaddress
import json
import logging
import signal
import socket
import subprocess
import sys
import tempfile
import time

from ...configs.errors import ConfigError, OutriderError
from ...configs.settings import Settings, split_address
from .environment import for_own_node
from .processes import DRAIN_SECONDS, OBJECT_STORE_BYTES, kill_descendants, stop_signals

logger = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1
_PATIENCE = 3  # looks at the head that must fail in a row


def node_label(node_rank: int) -> str:
    """A Ray resource that only this node has."""
    return f"node_rank_{node_rank}"


def token_error(address: str) -> ConfigError:
    return ConfigError(
        f"this node lacks the token of the Ray cluster at {address}. Run `ray get-auth-token` on "
        "its head node, and put what it prints in ~/.ray/auth_token or RAY_AUTH_TOKEN here"
    )


def route_to(address: str) -> str | None:
    """This node's address as `address` sees it, or None if nothing listens there."""
    try:
        with socket.create_connection(split_address(address), timeout=2) as connection:
            return connection.getsockname()[0]
    except OSError:
        return None


def wait_for_head(address: str, seconds: float) -> str:
    deadline = time.monotonic() + seconds
    while not (own_address := route_to(address)):
        if time.monotonic() > deadline:
            raise ConfigError(
                f"after --dist-timeout {seconds:g} s, no Ray head answers at {address}"
            )
        time.sleep(0.5)
    return own_address


def refuse_loopback(address: str, dist_init_addr: str) -> None:
    if ipaddress.ip_address(address).is_loopback:
        raise ConfigError(
            f"--dist-init-addr {dist_init_addr} is a loopback address here, which other nodes "
            "cannot reach: give node 0's address on the network"
        )


def join_head(settings: Settings, num_gpus: int, num_cpus: int) -> None:
    head = settings.dist_init_addr
    assert head is not None
    logger.info("Node %d is waiting for node 0 at %s", settings.node_rank, head)
    address = wait_for_head(head, settings.dist_timeout)
    refuse_loopback(address, head)
    flags = {
        "address": head,
        "node-ip-address": address,
        "num-cpus": num_cpus,
        "num-gpus": num_gpus,
        "resources": json.dumps({node_label(settings.node_rank): 1}),
        "object-store-memory": OBJECT_STORE_BYTES,
        # Any free ones, so that nodes can share a host.
        **dict.fromkeys(("min-worker-port", "max-worker-port", "dashboard-agent-listen-port"), 0),
    }
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block"]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        node = subprocess.Popen(
            command + [f"--{name}={value}" for name, value in flags.items()],
            env=for_own_node(address) | {"PYTHONUNBUFFERED": "1"},
            stdout=log,
            stderr=log,
            start_new_session=True,  # so that a signal to our group leaves time to drain
            preexec_fn=lambda: ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        try:
            logger.info("Joining as %s. The server's log and its endpoint are on node 0", address)
            _stay(node, head)
        finally:
            has_failed = node.poll() is not None
            kill_descendants()
        if has_failed and route_to(head):
            log.seek(0)
            output = log.read()
            if "token" in output.lower():
                raise token_error(head)
            raise OutriderError(f"this node's Ray has ended:\n{output.strip()[-2000:]}")


def _stay(node: subprocess.Popen, head: str) -> None:
    signals: list[int] = []
    for number in stop_signals():
        signal.signal(number, lambda number, _: signals.append(number))
    num_misses, deadline = 0, float("inf")
    while node.poll() is None and signals in ([], [signal.SIGTERM]) and time.monotonic() < deadline:
        if signals and deadline == float("inf"):
            logger.info(
                "Waiting for node 0 to finish open requests; a second signal ends it at once"
            )
            deadline = time.monotonic() + DRAIN_SECONDS
        num_misses = 0 if route_to(head) else num_misses + 1
        if num_misses == _PATIENCE:
            logger.info("Node 0 has stopped")
            return
        time.sleep(1)
