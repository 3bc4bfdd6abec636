"""One replica of the model as a Serve replica: an engine core, and the ranks that it owns."""

import asyncio
import contextlib
import gc
import threading
import time
import traceback
from collections.abc import Callable

import ray
from ray import serve

from outrider.cluster.core.remote_executor import RemoteExecutor
from outrider.cluster.core.server import EngineCoreServer
from outrider.cluster.ipc.stats import ReplicaReport
from outrider.cluster.metrics.log_format import configure_logging
from outrider.cluster.serve.autoscaling import QUEUE_DEPTH
from outrider.cluster.serve.bootstrap.env import WorkerEnv
from outrider.cluster.serve.grpc_port import check_replica_port, patch_replica_port
from outrider.cluster.serve.worker_actor import exit_with_parent
from outrider.cluster.serve.worker_group import start_workers
from outrider.configs.engine import EngineConfig
from outrider.configs.errors import OutriderError

_IDLE_SECONDS = 1  # ends a drain: time for the last outputs to leave, and a last request to arrive


class ReplicaDeployment:
    async def __init__(self, config: EngineConfig, worker_env: WorkerEnv) -> None:  # type: ignore[misc]
        """Returns when the ranks can take steps, so that Serve's rolling updates wait for that."""
        patch_replica_port()
        exit_with_parent()
        context = serve.get_replica_context()
        self._config, self._identity = config, config.identity
        self._name = context.replica_id.unique_id
        configure_logging(
            f"{self._name} core", config.settings.log_level, config.settings.log_format
        )
        self._failure: str | None = None
        self._cleanup = contextlib.ExitStack()
        try:
            await asyncio.to_thread(self._start, config, worker_env, context.rank.rank)
        except BaseException:
            self._cleanup.close()
            raise

    def _start(self, config: EngineConfig, worker_env: WorkerEnv, replica: int) -> None:
        workers = start_workers(
            config, worker_env, replica, "the head node", self._cleanup, self._name
        )
        actors = list(zip(workers.actors, workers.download(config), strict=True))
        loaded = workers.gather([actor.load_model.remote(local) for actor, local in actors])
        self._ranks, (self._capacity, *_), endpoints = map(list, zip(*loaded, strict=True))
        costs, *_ = workers.gather([actor.step_costs.remote(local) for actor, local in actors])
        executor = RemoteExecutor(config.topology, endpoints, self._capacity, costs)
        self._core = EngineCoreServer(config, executor, ray.util.get_node_ip_address())

        gc.freeze()
        loops = [actor.run.remote(config.topology, self._core.endpoint) for actor in workers.actors]
        for work in (self._core.run, lambda: workers.gather(loops)):
            threading.Thread(target=self._run_until_failure, args=(work,), daemon=True).start()

    def _run_until_failure(self, work: Callable[[], object]) -> None:
        try:
            work()
        except OutriderError as error:
            self._failure = self._failure or str(error)
        except Exception:
            self._failure = self._failure or f"the engine core failed:\n{traceback.format_exc()}"
        self._cleanup.close()  # the other ranks may be stuck in a collective

    async def report(self) -> ReplicaReport:
        return ReplicaReport(
            self._name,
            self._identity,
            self._core.endpoint,
            self._capacity.max_length,
            self._ranks,
            self._core.stats,
            self._find_failure(),
            self._core.status,
        )

    async def check_health(self) -> None:
        check_replica_port()
        if failure := self._find_failure():
            raise OutriderError(failure)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {QUEUE_DEPTH: self._queue_depth}

    async def __del__(self) -> None:
        """Drains the replica when Serve stops it, since Serve cannot see its requests."""
        last_busy = time.monotonic()
        while hasattr(self, "_core") and not self._find_failure():
            if self._queue_depth:
                last_busy = time.monotonic()
            elif time.monotonic() - last_busy > _IDLE_SECONDS:
                break
            await asyncio.sleep(0.1)
        self._cleanup.close()

    def _find_failure(self) -> str | None:
        """Why the replica has failed, if it has. Only the watchdog sees a hung or cut-off rank."""
        seconds = self._config.watchdog_timeout
        if not self._failure and self._core.is_stuck:
            self._failure = f"no step has finished for {seconds:g} s (--watchdog-timeout)"
        return self._failure

    @property
    def _queue_depth(self) -> int:
        counts = self._core.stats.counts
        return counts.num_running + counts.num_waiting
