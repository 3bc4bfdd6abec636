"""Environment variables: those that our Ray nodes start with, and those that ranks inherit."""

import os
from dataclasses import dataclass, field

from huggingface_hub import get_token

LOOPBACK = "127.0.0.1"
# A Ray head asks cloud metadata addresses where it runs, even with usage statistics off. A proxy
# on a closed local port keeps those requests on this machine.
_DEAD_PROXY = f"http://{LOOPBACK}:9"
_PROXY_VARIABLES = ("http_proxy", "HTTP_PROXY", "no_proxy", "NO_PROXY")
_SAVED_PREFIX = "OUTRIDER_SAVED_"
_INHERITED_PREFIXES = ("NCCL_", "TORCH_NCCL_", "GLOO_", "HF_ENDPOINT", "OTEL_")
_PROXY_MIDDLEWARE = "outrider.cluster.serve.proxy_middleware.middleware"

SERVE_TUNING = {
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Serve's controller warns about itself
    # Each of these threads would add a thread switch to every streamed chunk.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",  # a chunk costs a third of what a Ray generator takes
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": _PROXY_MIDDLEWARE,
    # On a busy host, Ray's own limits would kill processes that are only slow to start.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "300",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_agent_register_timeout_ms": "300000",
}
_RAY_TUNING = {
    # On few cores, a rank at low priority stalls its step whenever a process of Ray's wakes.
    "RAY_worker_niceness": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_gcs_server_port_wait_time_s": "120",
    "RAY_gcs_rpc_server_reconnect_timeout_s": "10",  # how long Serve's actors outlive a `kill -9`
}


def ray_node_env(address: str) -> dict[str, str]:
    """The environment for a Ray node at `address`: ours, tuned and with no telemetry."""
    direct = f"{LOOPBACK},localhost,{address}"
    values = (_DEAD_PROXY, _DEAD_PROXY, direct, direct)
    return {
        **SERVE_TUNING,
        **_RAY_TUNING,
        **os.environ,
        **{_SAVED_PREFIX + name: os.environ.get(name, "") for name in _PROXY_VARIABLES},
        **dict(zip(_PROXY_VARIABLES, values, strict=True)),
        "grpc_proxy": "",  # Serve's calls to other nodes must not go to that proxy
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name, 0 is what stops Ray from swapping loopback for an outside address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if address == LOOPBACK else "1",
    }


@dataclass(frozen=True)
class WorkerEnv:
    """What the actors inherit from the shell that launched the server.

    It is passed as an argument: a `runtime_env` would show HF_TOKEN in Ray's logs and dashboard.
    """

    variables: dict[str, str] = field(repr=False)
    num_threads: int | None = None  # for each rank

    @classmethod
    def capture(cls, num_threads: int | None = None) -> "WorkerEnv":
        variables = {k: v for k, v in os.environ.items() if k.startswith(_INHERITED_PREFIXES)}
        token = get_token()  # which may come from `hf auth login`
        return cls(variables | ({"HF_TOKEN": token} if token else {}), num_threads)

    @classmethod
    def capture_from_shell(cls) -> "WorkerEnv":
        """Also captures OMP_NUM_THREADS. Not for a Ray worker, where Ray has set that."""
        threads = os.environ.get("OMP_NUM_THREADS", "")
        return cls.capture(int(threads) if threads.isdecimal() else None)


def apply_worker_env(variables: dict[str, str]) -> None:
    """Applies a `WorkerEnv` in an actor. The node's own values win: it knows its interfaces."""
    for name, value in variables.items():
        os.environ.setdefault(name, value)
    if os.environ.get("http_proxy") == _DEAD_PROXY:  # downloads need the user's own proxy back
        for name in _PROXY_VARIABLES:
            os.environ.pop(name, None)
            if saved := os.environ.get(_SAVED_PREFIX + name):
                os.environ[name] = saved
