"""The Serve application: the `Api` deployment, and `Router`, whose replicas run the model."""

from dataclasses import replace
from typing import Any

import ray
from ray import serve

from outrider.cluster.serve.api_deployment import ApiDeployment
from outrider.cluster.serve.autoscaling import by_queue_depth
from outrider.cluster.serve.bootstrap.env import WorkerEnv
from outrider.cluster.serve.bootstrap.processes import DRAIN_SECONDS
from outrider.cluster.serve.proxy_middleware import API_DEPLOYMENT
from outrider.cluster.serve.ray_internals import ADDRESS_OPTIONS, HEAD_NODE_RESOURCE_NAME
from outrider.cluster.serve.replica_deployment import ReplicaDeployment
from outrider.configs.engine import EngineConfig, Hardware, resolve
from outrider.configs.errors import ConfigError
from outrider.configs.settings import Settings

# Serve's default of 5 would cap the batch. Waiting belongs in the scheduler's queue.
_MAX_ONGOING_REQUESTS = 16_384
# The head node has the public port, and is the one node that an autoscaler never removes.
_ON_HEAD_NODE = {"num_cpus": 0, "resources": {HEAD_NODE_RESOURCE_NAME: 0.001}}
_LAUNCH_ONLY_FLAGS = (*ADDRESS_OPTIONS, "ray_address", "dist_init_addr", "node_rank")


def serve_app(args: dict[str, Any]) -> serve.Application:
    """The `import_path` of a Serve config, whose `args` are the flags of `outrider serve`."""
    for name in args:
        if name.replace("-", "_") in _LAUNCH_ONLY_FLAGS:
            raise ConfigError(f"{name} has no effect in a Serve config: Serve and Ray decide it")
    settings = Settings.parse(args | {"ray_address": "auto"})
    settings.check_api_key()
    return build_app(resolve(settings, cluster_hardware(settings)), WorkerEnv.capture())


def cluster_hardware(settings: Settings) -> Hardware:
    """Counts the whole cluster's GPUs. With --device cuda, an autoscaler may add them later."""
    from outrider.workers.model_loader import detect_hardware

    num_gpus = int(ray.cluster_resources().get("GPU", 0)) or int(settings.device == "cuda")
    return replace(detect_hardware(), num_gpus=num_gpus)


def build_app(config: EngineConfig, worker_env: WorkerEnv) -> serve.Application:
    shared: dict[str, Any] = {
        "ray_actor_options": _ON_HEAD_NODE,
        "graceful_shutdown_timeout_s": DRAIN_SECONDS,
        "max_ongoing_requests": _MAX_ONGOING_REQUESTS,
        # A retry would fail the same way, minutes later. Replacements are still retried forever.
        "max_constructor_retry_count": 1,
    }
    replicas = serve.deployment(
        ReplicaDeployment,
        name="Router",
        health_check_period_s=1,  # Serve replaces a replica at its third failed check
        health_check_timeout_s=10,
        **shared,
        **_scaling(config),
    )
    # The API needs no device, so in a redeploy the new one starts before the old one stops.
    api = serve.deployment(serve.ingress()(ApiDeployment), name=API_DEPLOYMENT, **shared)
    api = api.options(num_replicas=config.num_api_servers, max_surge_percent=100)
    return api.bind(config, worker_env, replicas.bind(config, worker_env))


def _scaling(config: EngineConfig) -> dict[str, Any]:
    topology = config.topology
    if topology.min_replicas == topology.max_replicas:
        return {"num_replicas": topology.min_replicas}
    return {
        "autoscaling_config": {
            "min_replicas": topology.min_replicas,
            "max_replicas": topology.max_replicas,
            "target_ongoing_requests": config.max_requests_per_replica,  # past which requests wait
            "look_back_period_s": 15,
            "upscale_delay_s": 10,
            "policy": {"policy_function": f"{by_queue_depth.__module__}:{by_queue_depth.__name__}"},
        }
    }
