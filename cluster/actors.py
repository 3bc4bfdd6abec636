"""The router and the ranks as Ray actors. Ray places and supervises them, and carries no token."""

import gc
import os
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ..configs.engine import EngineConfig
from ..configs.errors import OutriderError
from ..workers.messages import Capacity, StepCost
from .router import Router, Status
from .scheduler import Limits, Scheduler
from .tuner import Tuner
from .wire import Endpoints


@dataclass(frozen=True)
class RankInfo:
    role: str
    rank: int
    node: str
    pid: int


@dataclass(frozen=True)
class Layout:
    """What came of starting the ranks."""

    capacity: Capacity
    ranks: list[RankInfo]


@ray.remote
class RankActor:
    def load(self, config: EngineConfig, rank: int, num_threads: int) -> tuple[RankInfo, Capacity]:
        # Imported here, so that the router's process stays free of torch.
        import torch

        from ..workers.group import Group
        from ..workers.worker import Worker

        _end_with_parent()
        torch.set_num_threads(num_threads)  # Ray would leave it one
        self._worker = Worker(config, Group())
        info = RankInfo("target", rank, ray.util.get_node_ip_address(), os.getpid())
        return info, self._worker.capacity

    def step_costs(self, config: EngineConfig) -> list[StepCost]:
        from ..workers.costs import step_costs

        return step_costs(self._worker, config)

    def run(self, endpoints: Endpoints) -> None:
        from .rank import run_rank

        gc.freeze()  # a full collection over torch's objects would take as long as many steps
        run_rank(self._worker, endpoints)


@ray.remote(num_cpus=0, max_concurrency=8)  # type: ignore[call-overload]
class RouterActor:
    """Owns the ranks, which end when it does. `run` and `watch` each keep one of its threads."""

    def __init__(self) -> None:
        self._layout: Future[Layout] = Future()

    def load(self, config: EngineConfig, num_threads: int) -> Layout:
        _end_with_parent()
        num_gpus = int(config.device == "cuda")
        group = placement_group([{"CPU": 1, "GPU": num_gpus}])
        self._rank: Any = RankActor.options(  # type: ignore[attr-defined]
            num_cpus=1,
            num_gpus=num_gpus,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group),
        ).remote()
        info, capacity = outcome(self._rank.load.remote(config, 0, num_threads), "rank 0")
        return Layout(capacity, [info])

    def start(self, config: EngineConfig, layout: Layout, endpoints: Endpoints) -> None:
        """It may time the ranks' steps, so nothing else should still be starting."""
        tuner = Tuner(config.menu, outcome(self._rank.step_costs.remote(config), "rank 0"))
        scheduler = Scheduler(Limits.of(config, layout.capacity.num_pages), tuner)
        self._router = Router(scheduler, endpoints)
        self._rank_loop = self._rank.run.remote(endpoints)
        self._layout.set_result(layout)

    def layout(self) -> Layout:
        """Waits until the ranks can take steps."""
        return self._layout.result()

    def run(self) -> None:
        gc.freeze()
        self._router.run()

    def watch(self) -> None:
        """Raises when a rank fails."""
        outcome(self._rank_loop, "rank 0")

    def status(self) -> Status:
        return self._router.status


def _end_with_parent() -> None:
    """Ray's own exit waits for the running call, and a loop that holds a GPU never returns."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def outcome(call: Any, actor: str) -> Any:
    """A remote call's result, or its failure as an error fit for the user."""
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, OutriderError):
            raise error.cause from None
        raise OutriderError(f"{actor} failed:\n{error.traceback_str}") from None
    except ray.exceptions.RayError:
        raise OutriderError(f"{actor} died; it may have been killed for lack of memory") from None
