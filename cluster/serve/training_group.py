"""The ranks of a training run as Ray actors, placed and connected as a replica's are."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import ray

from outrider.cluster.serve.bootstrap.env import WorkerEnv
from outrider.cluster.serve.placement import device_shortfall
from outrider.cluster.serve.worker_group import WorkerGroup, start_workers
from outrider.configs.engine import EngineConfig
from outrider.configs.errors import ConfigError
from outrider.configs.topology import Topology


class RayTrainingGroup:
    def __init__(self, workers: WorkerGroup) -> None:
        self._workers = workers

    def call(self, method: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Runs a method of `TrainingWorker` on every rank."""
        shared = ray.put(arguments)
        return self._workers.gather([a.train.remote(method, shared) for a in self._workers.actors])


@contextmanager
def ray_training_group(config: EngineConfig, worker_env: WorkerEnv) -> Iterator[RayTrainingGroup]:
    # All ranks are laid out as one replica, with an attention group for each data-parallel copy.
    settings = config.settings
    size = settings.tp_size * settings.dp_size
    layout = replace(config, topology=Topology(size, settings.dp_size, num_nodes=settings.nnodes))
    if not settings.ray_address and (shortfall := device_shortfall(layout)):
        raise ConfigError(shortfall)
    with ExitStack() as cleanup:
        workers = start_workers(layout, worker_env, 0, "this node", cleanup, "training")
        actors = zip(workers.actors, workers.download(config), strict=True)
        workers.gather([actor.load_for_training.remote(local) for actor, local in actors])
        yield RayTrainingGroup(workers)
