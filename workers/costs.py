"""What a decoding step costs on this device, by shape and batch size. Kept between starts."""

import contextlib
import hashlib
import logging
import os
import platform
import time
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path

import msgspec
import torch

from ..configs.engine import EngineConfig
from ..configs.shape import TreeShape
from .graphs import decode_rows
from .messages import StepCost, StepPlan
from .worker import LaunchedStep, Worker

logger = logging.getLogger(__name__)

_TYPICAL_LENGTH = 256
_CPU_ROWS = (1, 2, 4, 16)  # a CPU's steps are slow to measure, and their cost is near linear


def step_costs(worker: Worker, config: EngineConfig) -> list[StepCost]:
    """Empty if there is no shape to choose."""
    if config.menu.is_fixed:
        return []
    path = _cache_path(config)
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=list[StepCost])

    logger.info("Measuring the cost of each tree shape, once for this model and device")
    costs = [
        StepCost(shape, num_rows, _time_step(worker, shape, num_rows))
        for shape, max_rows in config.menu.max_rows.items()
        for num_rows in decode_rows(max_rows)
        if config.device == "cuda" or num_rows in (*_CPU_ROWS, max_rows)
    ]
    with contextlib.suppress(OSError):  # without a cache, the next start measures again
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(costs))
    return costs


@torch.inference_mode()
def _time_step(worker: Worker, shape: TreeShape, num_rows: int) -> float:
    """The quickest of a few steps on the scratch row."""
    rows = worker.step.rows
    plan = StepPlan(0, shape, [], [], [rows.scratch] * num_rows, [])

    def launch() -> LaunchedStep:
        rows.lengths[rows.scratch :].fill_(_TYPICAL_LENGTH)
        return worker.launch(plan)

    timings = []
    if worker.device.type == "cpu":
        for _ in range(3):
            start = time.perf_counter()
            launch()
            timings.append(time.perf_counter() - start)
        return min(timings)
    # Queued back to back, as when serving, so that launching is not counted.
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
    for end in ends:
        launch()
        end.record()
    ends[-1].synchronize()
    return min(before.elapsed_time(after) for before, after in pairwise(ends)) / 1000


def _cache_path(config: EngineConfig) -> Path:
    if config.device == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        hardware = f"{platform.node()} {torch.get_num_threads()}"
    draft = config.draft.config if config.draft else None
    work = (config.model, draft, config.menu, config.dtype, config.settings.page_size)
    software = (version("outrider"), torch.__version__, config.settings.disable_cuda_graph)
    key = hashlib.sha256(repr((hardware, work, software)).encode()).hexdigest()[:24]
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "outrider" / f"step-costs-{key}.json"
