"""The time of a decode step by tree shape and batch size, for self-tuning. It is cached on disk."""

import contextlib
import hashlib
import math
import os
import platform
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch

from outrider.configs.engine import EngineConfig
from outrider.configs.speculative.tree_shape import TreeShape
from outrider.workers.messages import TIMED_LENGTH, Filters, StepCost, StepPlan
from outrider.workers.profiling import roofline
from outrider.workers.runner.graph_sizes import decode_batch_sizes
from outrider.workers.start_up_log import phase
from outrider.workers.worker import Worker

# The rows and the context that attention's cost is measured at: too few rows to share a prefix.
_LONG_CONTEXTS = {"cuda": (4, 8192), "cpu": (1, 2048)}
_SAMPLED_ROWS = {"cuda": 32, "cpu": 4}  # that sampling's cost is measured at
_NUM_PASSES = 2
_MAX_EXCESS = 2  # a step may take this many times as long as one with more work
_CPU_ROWS = (1, 2, 4, 16)  # a CPU's steps are slow to measure, and their cost is near linear
_BANDWIDTH_BYTES = 2**28  # far more than the L2 cache, and still free beside the KV pool


class _Point(NamedTuple):
    shape: TreeShape
    num_rows: int
    length: int = TIMED_LENGTH
    temperature: float = 0


def step_costs(worker: Worker, config: EngineConfig) -> list[StepCost]:
    """Empty if the tree shape is fixed. All ranks take part, and only rank 0's figures are used."""
    if config.tree_shapes.is_fixed:
        return []
    path, world, costs = _cache_path(config), worker.groups.world, []
    with contextlib.suppress(OSError, msgspec.DecodeError):
        costs = msgspec.json.decode(path.read_bytes(), type=list[StepCost])
    if world.minimum(int(world.rank > 0 or bool(costs)), worker.device):
        return costs

    points = [
        _Point(shape, num_rows)
        for shape, max_rows in config.tree_shapes.max_rows.items()
        for num_rows in decode_batch_sizes(max_rows)
        if config.device == "cuda" or num_rows in (*_CPU_ROWS, max_rows)
    ]
    # Shapes compete at one batch size, so those are timed together: a machine's speed drifts.
    points.sort(key=lambda point: point.num_rows)
    doing = "Measuring the cost of each tree shape, once for this model and device"
    with phase(doing, world.rank == 0):
        timed = _best_times(worker, config, points)
        slopes, sampling = _context_slopes(worker, config), _sampling_seconds(worker, config)
    costs = [
        StepCost(shape, num_rows, seconds, *slopes[shape], sampling * shape.size)
        for (shape, num_rows, *_), seconds in timed.items()
    ]
    costs = [_clamp_outlier(cost, costs) for cost in costs]
    if world.rank == 0:
        with contextlib.suppress(OSError):  # without a cache, the next start measures again
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(msgspec.json.encode(costs))
    return costs


def _best_times(worker: Worker, config: EngineConfig, points: list[_Point]) -> dict[_Point, float]:
    """The best of several whole passes, so that a slow spell is left out."""
    passes = [[_time_step(worker, config, *point) for point in points] for _ in range(_NUM_PASSES)]
    return dict(zip(points, map(min, zip(*passes, strict=True)), strict=True))


def _context_slopes(worker: Worker, config: EngineConfig) -> dict[TreeShape, tuple[float, float]]:
    """The seconds that a token of context adds, in arithmetic and in reading its KV.

    A timed step reads one page over and over, so the second comes from the memory's bandwidth.
    """
    (most_rows, length), max_rows = _LONG_CONTEXTS[config.device], config.tree_shapes.max_rows
    lengths = (TIMED_LENGTH, min(length, config.context_length))
    if lengths[1] < 4 * TIMED_LENGTH:
        return dict.fromkeys(max_rows, (0.0, 0.0))
    rows = {shape: min(count, most_rows) for shape, count in max_rows.items()}
    points = [_Point(shape, count, each) for shape, count in rows.items() for each in lengths]
    timed = _best_times(worker, config, points)
    bandwidth = math.inf  # on a CPU the arithmetic takes longer
    if config.device == "cuda":
        num_shards = min(
            config.topology.attn_tp_size, 1 if config.model.mla else config.model.num_kv_heads
        )
        bandwidth = roofline.read_bandwidth(config.device, _BANDWIDTH_BYTES) * num_shards

    def slope(at: Callable[[int], float]) -> float:
        return max(at(lengths[1]) - at(lengths[0]), 0) / (lengths[1] - lengths[0])

    def slopes(shape: TreeShape) -> tuple[float, float]:
        arithmetic = slope(lambda length: timed[_Point(shape, rows[shape], length)] / rows[shape])
        return arithmetic, slope(partial(roofline.step_bytes, config, shape, 1)) / bandwidth

    return {shape: slopes(shape) for shape in max_rows}


def _sampling_seconds(worker: Worker, config: EngineConfig) -> float:
    """What a node adds if its request is not greedy: noise over the vocabulary.

    All shapes share one figure. Each one's own difference is too noisy to rank them by.
    """
    greedy = [
        _Point(shape, min(max_rows, _SAMPLED_ROWS[config.device]))
        for shape, max_rows in config.tree_shapes.max_rows.items()
    ]
    pairs = [(point._replace(temperature=1), point) for point in greedy]
    timed = _best_times(worker, config, [*chain(*pairs)])
    added = sum(timed[sampled] - timed[point] for sampled, point in pairs)
    return max(added, 0) / sum(point.num_rows * point.shape.size for point in greedy)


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
    return msgspec.structs.replace(cost, seconds=bound) if is_outlier else cost


@torch.inference_mode()
def _time_step(
    worker: Worker,
    config: EngineConfig,
    shape: TreeShape,
    num_rows: int,
    length: int,
    temperature: float,
) -> float:
    """Seconds to advance every row once. No row has pages yet, so all goes to the scratch page."""
    rows, is_dedicated = list(range(num_rows)), config.topology.has_dedicated_draft
    requests, generator = worker.runner.requests, torch.Generator(worker.device).manual_seed(0)
    # With a dedicated draft, one half of the batch is drafted while the other is verified.
    batches = [rows[::2], rows[1::2]] if is_dedicated and shape.depth and num_rows > 1 else [rows]
    requests.sampling.temperatures[rows] = temperature

    def launch() -> None:
        requests.lengths.fill_(length)
        if config.model.moe:  # equal tokens would choose the same experts. All ranks draw alike
            requests.trees.tokens.random_(config.model.vocab_size, generator=generator)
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
    switches = (settings.enable_deterministic_inference, settings.disable_custom_all_reduce)
    kernels = (settings.quantization, *switches)
    ranks = replace(config.topology, min_replicas=1, max_replicas=1)
    software = (version("outrider"), torch.__version__, settings.disable_cuda_graph, kernels)
    fields = StepCost.__struct_fields__
    key = hashlib.sha256(repr((hardware, work, ranks, software, fields)).encode()).hexdigest()[:24]
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "outrider" / f"step-costs-{key}.json"
