"""The time of a decode step by tree shape and batch size, for self-tuning. It is cached on disk."""

import contextlib
import hashlib
import os
import platform
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import msgspec
import torch

from outrider.configs.engine import EngineConfig
from outrider.configs.speculative.tree_shape import TreeShape
from outrider.workers.messages import Filters, StepCost, StepPlan
from outrider.workers.runner.graph_sizes import decode_batch_sizes
from outrider.workers.start_up_log import phase
from outrider.workers.worker import Worker

_TYPICAL_LENGTH = 256
_NUM_PASSES = 2
_MAX_EXCESS = 2  # a step may take this many times as long as one with more work
_CPU_ROWS = (1, 2, 4, 16)  # a CPU's steps are slow to measure, and their cost is near linear


def step_costs(worker: Worker, config: EngineConfig) -> list[StepCost]:
    """Empty if the tree shape is fixed. All ranks take part, and only rank 0's figures are used."""
    if config.tree_shapes.is_fixed:
        return []
    path, world, costs = _cache_path(config), worker.groups.world, []
    with contextlib.suppress(OSError, msgspec.DecodeError):
        costs = msgspec.json.decode(path.read_bytes(), type=list[StepCost])
    if world.minimum(int(world.rank > 0 or bool(costs)), worker.device):
        return costs

    is_dedicated = config.topology.has_dedicated_draft
    points = [
        (shape, num_rows)
        for shape, max_rows in config.tree_shapes.max_rows.items()
        for num_rows in decode_batch_sizes(max_rows)
        if config.device == "cuda" or num_rows in (*_CPU_ROWS, max_rows)
    ]
    doing = "Measuring the cost of each tree shape, once for this model and device"
    # The best of several whole passes, so that a slow spell, such as the first second, is left out.
    with phase(doing, world.rank == 0):
        passes = [
            [_time_step(worker, *point, is_dedicated) for point in points]
            for _ in range(_NUM_PASSES)
        ]
    best = map(min, zip(*passes, strict=True))
    costs = [StepCost(s, n, seconds) for (s, n), seconds in zip(points, best, strict=True)]
    costs = [_clamp_outlier(cost, costs) for cost in costs]
    if world.rank == 0:
        with contextlib.suppress(OSError):  # without a cache, the next start measures again
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(msgspec.json.encode(costs))
    return costs


def _clamp_outlier(cost: StepCost, costs: list[StepCost]) -> StepCost:
    """Replaces a time that is far above that of a step with more work by that step's time.

    On a busy machine every pass may be slow, and the cache would keep the bad figure for good.
    """
    bound = min(
        other.seconds
        for other in costs
        if other.num_rows >= cost.num_rows
        and other.shape.size >= cost.shape.size
        and other.shape.depth >= cost.shape.depth
    )
    is_outlier = cost.seconds > _MAX_EXCESS * bound
    return StepCost(cost.shape, cost.num_rows, bound) if is_outlier else cost


@torch.inference_mode()
def _time_step(worker: Worker, shape: TreeShape, num_rows: int, is_dedicated: bool) -> float:
    """Seconds to advance every row once. No row has pages yet, so all goes to the scratch page."""
    rows = list(range(num_rows))
    # With a dedicated draft, one half of the batch is drafted while the other is verified.
    batches = [rows[::2], rows[1::2]] if is_dedicated and shape.depth and num_rows > 1 else [rows]

    def launch() -> None:
        worker.runner.requests.lengths.fill_(_TYPICAL_LENGTH)
        for batch in batches:
            worker.launch(StepPlan(0, shape, [], {}, batch, [], filters=Filters.NONE))

    if worker.device.type == "cpu":
        if is_dedicated:
            launch()  # the draft's time shows only in the step that waits for it
        start = time.perf_counter()
        launch()
        return time.perf_counter() - start
    # Queued behind another step, as when serving, so that launching is not counted.
    before, after = ends = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    for end in ends:
        launch()
        end.record()
    after.synchronize()
    return before.elapsed_time(after) / 1000


def _cache_path(config: EngineConfig) -> Path:
    if config.device == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        hardware = f"{platform.node()} {torch.get_num_threads()}"
    settings = config.settings
    draft = config.draft
    if draft and not draft.plugin:  # only its folder tells how large a plugin's model is
        draft = replace(draft, folder=None, origin=None)
    dtypes = (config.dtype, settings.has_fp8_kv)
    work = (config.model, draft, config.tree_shapes, dtypes, settings.page_size)
    kernels = (settings.quantization, settings.enable_deterministic_inference)
    ranks = replace(config.topology, min_replicas=1, max_replicas=1)
    software = (version("outrider"), torch.__version__, settings.disable_cuda_graph, kernels)
    key = hashlib.sha256(repr((hardware, work, ranks, software)).encode()).hexdigest()[:24]
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "outrider" / f"step-costs-{key}.json"
