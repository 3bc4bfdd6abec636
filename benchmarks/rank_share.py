"""One rank's share of a step of the Llama-3.1-70B shape, with its collectives counted and left out.

On a GPU, from the repository root: python benchmarks/rank_share.py
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from outrider.cli.bench.report import table
from outrider.cli.bench.steps import time_steps
from outrider.cluster.core.inproc_client import InprocClient
from outrider.cluster.core.uniproc_executor import UniprocExecutor
from outrider.configs.bench import BenchSettings
from outrider.configs.engine import Hardware, resolve
from outrider.configs.speculative.tree_shape import NO_SPECULATION, TreeShape
from outrider.workers.distributed.groups import Group, Groups
from outrider.workers.messages import Filters, StepSize
from outrider.workers.runner.model_runner import dummy_run

SHAPE = "configs/shapes/llama-3.1-70b"
TP_SIZES = (8, 16)
SHAPES = (NO_SPECULATION, TreeShape(5, 4, 8))
BATCHES = (1, 32, 64)


@dataclass(frozen=True)
class Alone(Group):
    """Rank 0 of a group whose other ranks are not there."""

    num_ranks: int = 1
    tally: Counter[str] = field(default_factory=Counter)

    @property
    def size(self) -> int:
        return self.num_ranks

    def all_reduce(self, x: Tensor) -> Tensor:
        self.tally.update({"all-reduces": 1, "reduced, MB": x.nbytes / 1e6})
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        self.tally.update({"all-gathers": 1, "gathered, MB": self.size * x.nbytes / 1e6})
        return torch.cat([x] * self.size)


def measure(tp_size: int, shape: TreeShape) -> list[dict[str, Any]]:
    settings = BenchSettings(
        model_path=SHAPE,
        load_format="dummy",
        speculative_draft_model_path=f"{SHAPE}-eagle3",
        speculative_num_steps=shape.depth,
        speculative_eagle_topk=shape.topk or None,
        speculative_num_draft_tokens=shape.size,
        tp_size=tp_size,
        max_running_requests=max(BATCHES),
        max_total_tokens=40_000,
        num_steps=64,
    )
    config = resolve(settings.for_engine(), Hardware(tp_size, False))
    group = Alone(num_ranks=tp_size)
    rank = UniprocExecutor(config, Groups(attention=group, mlp=group))
    client, rows = InprocClient(config, rank), []
    for batch in BATCHES:
        seconds = min(time_steps(client, batch, settings)[1] for _ in range(2))
        group.tally.clear()
        with torch.inference_mode():
            dummy_run(rank.worker.runner, StepSize(shape, batch, filters=Filters.NONE))
        about = {"TP": tp_size, "shape": str(shape) if shape.depth else "plain", "batch": batch}
        weights = {"weights, GiB": rank.worker.weight_bytes / 2**30}
        rows.append(about | {"step, ms": 1000 * seconds} | weights | dict(group.tally))
    return rows


if __name__ == "__main__":
    print(table([row for size in TP_SIZES for shape in SHAPES for row in measure(size, shape)]))
