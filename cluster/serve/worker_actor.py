"""A rank as a Ray actor. Its methods are the stages of start-up, in order."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any

import ray
import zmq

from outrider.cluster.ipc.stats import RankInfo, WorkerStats
from outrider.cluster.ipc.transport import Channel, Endpoint, listen, open_dealer
from outrider.cluster.metrics.log_format import configure_logging
from outrider.cluster.serve.bootstrap.env import apply_worker_env
from outrider.cluster.serve.node_info import NodeInfo, inspect_node
from outrider.configs.engine import EngineConfig, localize
from outrider.configs.errors import ConfigError
from outrider.configs.topology import Topology
from outrider.workers.control import ControlCall
from outrider.workers.messages import Capacity, Probe, RankSpec, StepCost, StepPlan


@ray.remote
class WorkerActor:
    """Each method imports what it needs, so that the engine core's process never loads torch."""

    def configure_logging(self, process: str, level: str, log_format: str) -> None:
        configure_logging(process, level, log_format)

    def start(self, variables: dict[str, str], device: str) -> NodeInfo:
        exit_with_parent()
        apply_worker_env(variables)
        node_id, gpu_ids = ray.get_runtime_context().get_node_id(), map(str, ray.get_gpu_ids())
        self._node = inspect_node(node_id, ray.util.get_node_ip_address(), [*gpu_ids], device)
        return self._node

    def download(self, config: EngineConfig) -> EngineConfig:
        try:
            return localize(config)
        except ConfigError as error:
            raise ConfigError(f"on node {self._node.name}, {error}") from None

    def open_store(self) -> tuple[str, int]:
        from outrider.workers.distributed.init import open_store

        self._store = open_store(self._node.address)
        return self._node.address, self._store.port

    def connect(self, spec: RankSpec, topology: Topology, store: tuple[str, int]) -> None:
        from outrider.workers.distributed.init import init_distributed

        self._spec, self._groups = spec, init_distributed(spec, topology, store)

    def load_model(self, config: EngineConfig) -> tuple[RankInfo, Capacity, Endpoint]:
        from outrider.workers.worker import Worker

        rank, node, groups = self._spec.rank, self._node, self._groups
        self._worker = Worker(config, groups, self._spec.local_world_size)
        socket, endpoint = listen(zmq.Context(), zmq.DEALER, node.address)
        self._channel = Channel[StepPlan | ControlCall](socket, StepPlan | ControlCall)
        named_groups = {  # these keys are public, in /server_info
            "world": groups.world,
            "attention": groups.attention,
            "mlp": groups.mlp,
            "peers": groups.peers,
            "features": groups.features,
            "trees": groups.trees,
        }
        info = RankInfo(
            config.topology.role(rank),
            rank,
            config.topology.group_of(rank),
            node.address,
            os.getpid(),
            f"cuda:{node.gpu_ids[0]}" if node.gpu_ids else "cpu",
            self._worker.weight_bytes,
            {name: group.members for name, group in named_groups.items() if group.members},
        )
        return info, self._worker.capacity, endpoint

    def step_costs(self, config: EngineConfig) -> list[StepCost]:
        from outrider.workers.profiling.step_costs import step_costs

        return step_costs(self._worker, config)

    def run(self, topology: Topology, engine_core: Endpoint) -> None:
        from outrider.workers.loop import run_worker_loop

        threading.Thread(target=self._send_stats, args=(engine_core,), daemon=True).start()
        run_worker_loop(self._worker, self._channel, self._spec.rank in topology.leaders)

    def _send_stats(self, engine_core: Endpoint) -> None:
        channel = Channel(open_dealer(zmq.Context(), engine_core), WorkerStats)
        channel.socket.connect(engine_core.address)
        timer = self._worker.step_timer
        while True:
            channel.send(WorkerStats(self._spec.rank, timer.step_seconds, timer.memory_bytes))
            time.sleep(1)

    def load_for_training(self, config: EngineConfig) -> None:
        """Replaces `load_model` in `outrider train-draft`."""
        from outrider.cluster.training.worker import TrainingWorker

        self._training_worker = TrainingWorker(config, self._groups, self._spec.local_world_size)

    def train(self, method: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        return self._training_worker.call(method, *arguments)[0]

    def probe(self, download_dir: str | None) -> Probe:
        """Replaces `load_model` in `outrider doctor`."""
        from outrider.workers.profiling.doctor_probe import probe

        return probe(self._groups.world, self._spec, download_dir)


def exit_with_parent() -> None:
    """Ends an actor when its raylet dies. Ray would wait for its loop, which never returns."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
