"""A private Ray for one server: it stays on loopback and leaves nothing behind."""

import contextlib
import logging
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator

import psutil

_LOOPBACK = "127.0.0.1"
# A Ray head asks cloud metadata addresses where it runs, even with usage statistics off. A proxy
# on a closed local port keeps those requests on this machine.
_DEAD_PROXY = f"http://{_LOOPBACK}:9"
CONTAINMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "http_proxy": _DEAD_PROXY,
    "HTTP_PROXY": _DEAD_PROXY,
    "no_proxy": f"{_LOOPBACK},localhost",
    "NO_PROXY": f"{_LOOPBACK},localhost",
    # Despite its name, this is what stops Ray from swapping loopback for an outside address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_TUNING = {
    "RAY_SERVE_LOG_TO_STDERR": "0",
    # On a small CPU, whenever one of Ray's own processes wakes, every thread of a step waits.
    "RAY_worker_niceness": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_gcs_rpc_server_reconnect_timeout_s": "10",  # how long Serve's actors outlive a `kill -9`
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Serve's controller warns about itself
    # Each of these threads would add a hand-over to every streamed chunk.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",  # a chunk costs a third of what a Ray generator takes
}
_OBJECT_STORE_BYTES = 128 * 2**20  # only HTTP bodies pass through it
_MAX_TEMP_PATH = 32  # Unix sockets go below it, and their paths are limited to 107 bytes


def stop_signals() -> list[signal.Signals]:
    """A closed terminal stops the server too, unless it runs under nohup."""
    hangs_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])]


def interrupt_on_signals() -> None:
    """Until there are requests to drain, every signal to stop means the same as Ctrl-C."""
    for number in stop_signals():
        signal.signal(number, signal.default_int_handler)


@contextlib.contextmanager
def _shielded() -> Iterator[None]:
    """Processes started here ignore signals to the whole group, so that we can drain first."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextlib.contextmanager
def embedded_ray(num_gpus: int) -> Iterator[None]:
    """Downloads must come first, since this changes the process's proxy settings."""
    assert "ray" not in sys.modules, "Ray reads its environment when it is imported"
    os.environ.update(_TUNING | dict(os.environ) | CONTAINMENT)
    if len(tempfile.gettempdir()) > _MAX_TEMP_PATH:
        tempfile.tempdir = os.environ["TMPDIR"] = "/tmp"
    import ray

    try:
        with _shielded():
            ray.init(
                address="local",
                _node_ip_address=_LOOPBACK,
                num_cpus=1,  # Ray keeps an idle process for each; only a rank asks for one
                num_gpus=num_gpus,
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
            )
            interrupt_on_signals()  # Ray has put in handlers of its own
        yield
    finally:
        # Listed first: once their parents are gone, Ray's workers are no longer our descendants.
        descendants = psutil.Process().children(recursive=True)
        # Ray disconnects at once, and then waits in vain for each to heed a SIGTERM.
        killer = threading.Timer(1, _kill, [descendants])
        killer.start()
        ray.shutdown()
        killer.join()
        psutil.wait_procs(descendants, timeout=3)


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
