"""A plain decoding step of the expert and FP8 shapes, beside the time that its bytes take to read.

Random weights do not route evenly, so the floor counts the experts that were in fact chosen.
On a GPU with 80 GB, from the repository root: python benchmarks/model_steps.py [SHAPE ...]
"""

import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any
from unittest.mock import patch

from torch import Tensor

from outrider.cli.bench.report import table
from outrider.cli.bench.steps import time_steps
from outrider.cluster.core.inproc_client import InprocClient
from outrider.cluster.core.uniproc_executor import UniprocExecutor
from outrider.configs.bench import BenchSettings
from outrider.configs.engine import resolve
from outrider.configs.speculative.tree_shape import NO_SPECULATION
from outrider.kernels.moe.select_experts import Routes
from outrider.workers.distributed.groups import Groups
from outrider.workers.layers.moe import MoE
from outrider.workers.model_loader import detect_hardware
from outrider.workers.profiling import roofline

NAMES = ("qwen3-30b-a3b", "qwen3.5-35b-a3b", "deepseek-v3-5-layers", "llama-3.1-8b")
SHAPES = [f"configs/shapes/{name}" for name in NAMES]
BATCHES = (1, 32)


def experts_used(
    rank: UniprocExecutor, client: InprocClient, batch: int, settings: BenchSettings
) -> float:
    """The mean over layers and steps, in a second run of the same requests with no graphs."""
    counts, route = [], MoE.route

    def counting(layer: MoE, x: Tensor) -> Routes:
        routes = route(layer, x)
        if len(x) == batch:
            counts.append(len(routes.experts[:, : layer.config.top_k].unique()))
        return routes

    with (
        patch.object(MoE, "route", counting),
        patch.object(rank.worker.graphs, "whole", {}),
    ):
        time_steps(client, batch, settings)
    return statistics.mean(counts)


def measure(shape: str) -> list[dict[str, Any]]:
    settings = BenchSettings(
        model_path=shape,
        load_format="dummy",
        speculative_algorithm="NONE",
        max_running_requests=max(BATCHES),
        max_total_tokens=16_000,
        temperature=1.0,  # greedy random models repeat one token, and so one set of experts
        num_steps=64,
    )
    config = resolve(settings.for_engine(), detect_hardware())
    if not config.model.moe:
        settings = settings.model_copy(update={"quantization": "fp8"})
        config = resolve(settings.for_engine(), detect_hardware())
    bandwidth, rank = roofline.read_bandwidth(config.device), UniprocExecutor(config, Groups())
    client, rows = InprocClient(config, rank), []
    for batch in BATCHES:
        runs = [time_steps(client, batch, settings) for _ in range(3)]
        _, step, length = map(statistics.median, zip(*runs, strict=True))
        used = experts_used(rank, client, batch, settings) if config.model.moe else None
        floor = roofline.step_bytes(config, NO_SPECULATION, batch, int(length), used) / bandwidth
        rows.append(
            {
                "model": config.folder.name + (" in FP8" if settings.quantization else ""),
                "batch": batch,
                "experts used": used,
                "if even": used and roofline.expected_experts(config.model, batch),
                "step, ms": 1000 * step,
                "floor, ms": 1000 * floor,
                "over floor": step / floor,
            }
        )
    return rows


if __name__ == "__main__":
    # A process for each, since each takes most of the GPU's memory.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        print(table([row for rows in pool.map(measure, sys.argv[1:] or SHAPES) for row in rows]))
