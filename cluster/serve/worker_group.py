"""The ranks of one replica as Ray actors, taken through each stage of start-up together."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import ray

from outrider.cluster.serve.bootstrap.env import WorkerEnv
from outrider.cluster.serve.bootstrap.ray_errors import without_traceback
from outrider.cluster.serve.node_info import NodeInfo, check_addresses, check_versions
from outrider.cluster.serve.placement import RankPlacement, place_replica
from outrider.cluster.serve.worker_actor import WorkerActor
from outrider.configs.engine import EngineConfig
from outrider.configs.errors import OutriderError
from outrider.configs.topology import Topology
from outrider.workers.messages import RankSpec
from outrider.workers.start_up_log import phase

_ROOT_CAUSE_SECONDS = 1  # after one rank's error, to hear whether another rank has died


class WorkerGroup:
    """One `WorkerActor` for each rank. The actors end with the process that made them."""

    def __init__(self, placements: Sequence[RankPlacement], timeout: float) -> None:
        actor: Any = WorkerActor
        self.actors = [
            actor.options(num_cpus=cpus, num_gpus=gpus, scheduling_strategy=strategy).remote()
            for _, cpus, gpus, strategy in placements
        ]
        self.node_infos: list[NodeInfo] = []  # by rank, once they have started
        self._placements, self._timeout = placements, timeout

    def start(self, worker_env: WorkerEnv, device: str) -> None:
        calls = [actor.start.remote(worker_env.variables, device) for actor in self.actors]
        self.node_infos = self.gather(calls, lambda late: f"{self._describe(late)} did not start")

    def connect(
        self,
        topology: Topology,
        num_threads: int | None,
        replicas_per_node: int,
        environment: dict[str, str],
    ) -> None:
        """Forms the ranks' process groups."""
        check_addresses(self.node_infos)

        def explain(late: list[int]) -> str:
            ends = {f"{n.advertised_address} by {n.interface_setting}" for n in self.node_infos}
            return (
                f"{self._describe(late)} could not reach its peers. "
                f"All TCP ports must be open between {' and '.join(sorted(ends))}"
            )

        store = ("", 0)
        if topology.world_size > 1:
            (store,) = self.gather([self.actors[0].open_store.remote()], explain)
        calls = []
        for rank, actor in enumerate(self.actors):
            local_ranks, device, variables = self._local_ranks(rank), "cpu", environment
            if self.node_infos[rank].gpu_ids:
                # Ray shows a rank only its own GPU, but NCCL's P2P needs the local ranks' too.
                visible = ",".join(self.node_infos[other].gpu_ids[0] for other in local_ranks)
                variables = environment | {"CUDA_VISIBLE_DEVICES": visible}
                device = f"cuda:{local_ranks.index(rank)}"
            local_world_size = len(local_ranks) * replicas_per_node
            spec = RankSpec(rank, device, local_world_size, variables, num_threads)
            calls.append(actor.connect.remote(spec, topology, store))
        self.gather(calls, explain)

    def download(self, config: EngineConfig) -> list[EngineConfig]:
        """Downloads once on each node, with no timeout. Returns each rank's config for its copy."""
        first_ranks = [self._local_ranks(rank)[0] for rank in range(len(self.actors))]
        calls = {
            rank: self.actors[rank].download.remote(config.for_ranks()) for rank in set(first_ranks)
        }
        # Otherwise the command has downloaded everything already.
        with phase("Downloading the files that each node lacks", config.settings.is_on_a_cluster):
            return self.gather([calls[first] for first in first_ranks])

    def gather(
        self, calls: Sequence[Any], explain_timeout: Callable[[list[int]], str] | None = None
    ) -> list[Any]:
        """Returns each rank's result, or raises the first failure.

        --dist-timeout applies only with `explain_timeout`, which is given the late ranks.
        """
        deadline = time.monotonic() + self._timeout
        pending = list(set(calls))
        while pending:
            timeout = max(deadline - time.monotonic(), 0) if explain_timeout else None
            done, pending = ray.wait(pending, timeout=timeout)
            if explain_timeout and not done:
                late = [rank for rank, call in enumerate(calls) if call in pending]
                raise OutriderError(
                    f"after --dist-timeout {self._timeout:g} s, {explain_timeout(late)}"
                )
            if _error_of(done[0]):
                raise self._root_cause(calls, done[0])
        return ray.get(list(calls))

    def kill(self) -> None:
        for actor in self.actors:
            ray.kill(actor)

    def _root_cause(self, calls: Sequence[Any], failed: Any) -> OutriderError:
        """Prefers a rank's death to the errors that it causes in the other ranks' collectives."""
        unique = list(set(calls))
        done, _ = ray.wait(unique, num_returns=len(unique), timeout=_ROOT_CAUSE_SECONDS)
        for call in done:
            error = _error_of(call)
            if error and not isinstance(error, ray.exceptions.RayTaskError):
                rank = calls.index(call)
                if not self.node_infos:
                    cause = without_traceback(error)
                    return OutriderError(f"{self._describe([rank])} did not start: {cause}")
                return OutriderError(
                    f"rank {rank} died; it may have been killed for lack of memory, "
                    f"or its node {self._placements[rank].address} lost"
                )
        error = _error_of(failed)
        if isinstance(error.cause, OutriderError):
            return error.cause
        return OutriderError(f"rank {calls.index(failed)} failed:\n{error}")

    def _describe(self, ranks: list[int]) -> str:
        return ", ".join(f"rank {rank} on {self._placements[rank].address}" for rank in ranks)

    def _local_ranks(self, rank: int) -> list[int]:
        node_id = self.node_infos[rank].node_id
        return [other for other, info in enumerate(self.node_infos) if info.node_id == node_id]


def start_workers(
    config: EngineConfig,
    worker_env: WorkerEnv,
    replica: int,
    this_node: str,
    cleanup: ExitStack,
    name: str,
) -> WorkerGroup:
    """Places, starts and connects a replica's ranks. They run until `cleanup` closes.

    `replica` is its index, and `name` is what the ranks' log calls it.
    """
    topology, settings = config.topology, config.settings
    with phase("Placing the ranks"):
        workers = WorkerGroup(place_replica(config, replica, cleanup), settings.dist_timeout)
        cleanup.callback(workers.kill)
        for rank, actor in enumerate(workers.actors):
            process = f"{name} rank {rank}"
            actor.configure_logging.remote(process, settings.log_level, settings.log_format)
        workers.start(worker_env, config.device)
    check_versions(workers.node_infos, this_node)
    replicas_per_node = math.ceil(topology.max_replicas * topology.num_nodes / settings.nnodes)
    with phase("Starting torch on the ranks, and connecting them"):
        workers.connect(topology, worker_env.num_threads, replicas_per_node, {})
    return workers


def _error_of(call: Any) -> Any:
    try:
        ray.get(call)
    except ray.exceptions.RayError as error:
        return error
    return None
