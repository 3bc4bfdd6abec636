"""The executor for several ranks on this machine without Ray, which `Engine` uses.

The ranks are forked from one launcher, which is this module run as a program. So torch is imported
once for all, and the user's own script is never run again. Steps travel as they do in the server.
A pipe to each rank does what Ray does there: it starts the rank, and reports its failure or death.
"""

import contextlib
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
import weakref
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import zmq

from outrider.cluster.core.remote_executor import RemoteExecutor
from outrider.cluster.ipc.transport import Channel, listen
from outrider.cluster.metrics.log_format import configure_logging
from outrider.configs.engine import EngineConfig
from outrider.configs.errors import ConfigError, OutriderError
from outrider.workers.control import ControlCall, ControlReply
from outrider.workers.distributed.init import init_distributed, open_store
from outrider.workers.loop import run_worker_loop
from outrider.workers.messages import RankSpec, StepPlan, StepResult
from outrider.workers.profiling.step_costs import step_costs
from outrider.workers.worker import Worker

_LOOPBACK = "127.0.0.1"


def local_rank_specs(config: EngineConfig) -> list[RankSpec]:
    size, on_gpu = config.topology.world_size, config.device == "cuda"
    environment = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    num_threads = max(torch.get_num_threads() // size, 1)
    devices = [f"cuda:{rank}" if on_gpu else "cpu" for rank in range(size)]
    return [RankSpec(rank, devices[rank], size, environment, num_threads) for rank in range(size)]


class MultiprocExecutor(RemoteExecutor):
    def __init__(self, config: EngineConfig) -> None:
        plugin = config.draft and config.draft.plugin
        if plugin and (plugin.__module__ == "__main__" or "<" in plugin.__qualname__):
            raise ConfigError(f"other ranks cannot import {plugin.__name__}: put it in a module")
        specs = local_rank_specs(config)
        self._pipes, theirs = zip(*(multiprocessing.Pipe() for _ in specs), strict=True)
        descriptors = [pipe.fileno() for pipe in theirs]
        launcher = subprocess.Popen(
            [sys.executable, "-m", __name__, *map(str, descriptors)],
            stdin=subprocess.PIPE,
            pass_fds=descriptors,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # to find a plugin
            start_new_session=True,  # Ctrl-C is for this process to act on
        )
        end_ranks = weakref.finalize(self, launcher.communicate)  # it ends with its input
        for pipe in theirs:
            pipe.close()
        try:
            self._store = open_store(_LOOPBACK)
            level = logging.getLevelName(logging.getLogger("outrider").getEffectiveLevel())
            log = (level, config.settings.log_format)
            for pipe, spec in zip(self._pipes, specs, strict=True):
                pipe.send((config.for_ranks(), spec, (_LOOPBACK, self._store.port), log))
            endpoints, capacities, costs = zip(*self._read_pipes(), strict=True)
        except BaseException:
            end_ranks()
            raise
        super().__init__(config.topology, endpoints, capacities[0], costs[0])
        weakref.finalize(self, _close, self.context, self._ranks)
        self._is_usable = True  # false while a step has reached only some ranks, or one has failed

    def launch(self, plans: Sequence[StepPlan]) -> None:
        with self._uninterrupted():
            super().launch(plans)

    def results(self) -> list[StepResult]:
        self._wait_for(self.leaders)  # Ctrl-C nearly always lands here, where it does no harm
        with self._uninterrupted():
            return super().results()

    def control(self, call: ControlCall) -> list[ControlReply]:
        with self._uninterrupted():
            return super().control(call)

    def drain(self) -> None:
        if self._is_usable:
            super().drain()

    @contextlib.contextmanager
    def _uninterrupted(self) -> Iterator[None]:
        """An exception inside leaves the ranks out of step, so the engine refuses further work."""
        if not self._is_usable:
            raise OutriderError("this engine's ranks have failed: make a new one")
        self._is_usable = False
        yield
        self._is_usable = True

    def _replies(self) -> list[ControlReply]:
        self._wait_for(self._ranks)
        return super()._replies()

    def _wait_for(self, ranks: Sequence[Channel]) -> None:
        """Waits until each has a message, and raises as soon as any rank fails."""
        for rank in ranks:
            ready, _, _ = zmq.select([rank.socket, *self._pipes], [], [])
            if ready != [rank.socket]:
                self._is_usable = False
                self._read_pipes()  # which raises, since a running rank writes only its failure

    def _read_pipes(self) -> list[Any]:
        """One message from each rank. Raises as soon as any rank fails."""
        received: dict[int, Any] = {}
        while silent := [pipe for rank, pipe in enumerate(self._pipes) if rank not in received]:
            for rank in map(self._pipes.index, wait(silent)):
                try:
                    received[rank] = self._pipes[rank].recv()
                except (EOFError, ConnectionError):
                    raise OutriderError(f"rank {rank} died") from None
            for message in received.values():  # checked second, since a death causes such errors
                if isinstance(message, OutriderError):
                    raise message
        return [received[rank] for rank in sorted(received)]


def _close(context: zmq.Context, ranks: Sequence[Channel]) -> None:
    for rank in ranks:
        rank.socket.close()
    context.term()


def _run_rank(descriptor: int, all_descriptors: list[int]) -> None:
    for other in set(all_descriptors) - {descriptor}:
        os.close(other)  # or another rank's death would not close its pipe
    pipe = Connection(descriptor)
    config, spec, store, log = pipe.recv()
    configure_logging(f"rank {spec.rank}", *log)
    try:
        groups = init_distributed(spec, config.topology, store)
        worker = Worker(config, groups, spec.local_world_size)
        socket, endpoint = listen(zmq.Context(), zmq.DEALER, _LOOPBACK)
        pipe.send((endpoint, worker.capacity, step_costs(worker, config)))
        core = Channel[StepPlan | ControlCall](socket, StepPlan | ControlCall)
        run_worker_loop(worker, core, spec.rank in config.topology.leaders)
    except Exception as error:
        if not isinstance(error, OutriderError):
            error = OutriderError(f"rank {spec.rank} failed:\n{traceback.format_exc()}")
        with contextlib.suppress(ConnectionError):
            pipe.send(error)
    signal.pause()  # leaving would make the others fail too, and hide the cause


def _run_launcher(descriptors: list[int]) -> None:
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=_run_rank, args=(own, descriptors)) for own in descriptors]
    for rank in ranks:
        rank.start()
    for descriptor in descriptors:
        os.close(descriptor)
    sys.stdin.read()  # until the engine closes it, or dies
    for rank in ranks:
        rank.kill()
    for rank in ranks:
        rank.join()


if __name__ == "__main__":
    _run_launcher([int(word) for word in sys.argv[1:]])
    os._exit(0)  # unloading torch takes a second
