"""A rank's CUDA graphs, all captured at start-up. A step that fits none of them runs eagerly."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from outrider.configs.speculative.tree_shape import TreeShape
from outrider.workers.batch.input_batch import InputBatch
from outrider.workers.messages import StepSize
from outrider.workers.runner.cuda_graphs import GraphPool
from outrider.workers.runner.graph_sizes import split_sizes
from outrider.workers.runner.model_runner import AnyRunner, ModelRunner
from outrider.workers.runner.split_step import EagerSplitStep, GraphSplitStep, SplitStep


class StepGraphs:
    def __init__(
        self,
        runner: AnyRunner,
        sizes: Sequence[StepSize],  # smallest first
        memory: torch.cuda.MemPool | None = None,
    ) -> None:
        self._runner, own_split_sizes = runner, split_sizes(sizes)
        self._sizes = defaultdict[tuple[TreeShape, bool], list[StepSize]](list)
        for is_split, each in ((False, sizes), (True, own_split_sizes)):
            for size in each:
                self._sizes[size.shape, is_split].append(size)
        self.whole: dict[StepSize, Callable[[Tensor], Tensor]] = {}
        self.split: dict[StepSize, GraphSplitStep] = {}
        if not sizes:
            return
        self._pool = pool = GraphPool(memory)
        self.whole = {graph.size: graph for graph in pool.capture_steps(runner, sizes)}
        if isinstance(runner, ModelRunner):  # a dedicated draft does not sample
            self.split = {s: GraphSplitStep(runner, s, pool) for s in reversed(own_split_sizes)}
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def smallest_for(self, sizes: Sequence[StepSize], is_split: bool) -> StepSize | None:
        """The smallest size that has a graph, and to which all of `sizes` can be padded."""
        own = self._sizes[sizes[0].shape, is_split]
        return next((size for size in own if all(map(size.holds, sizes))), None)

    def run(self, size: StepSize, packed: Tensor) -> Tensor:
        if graph := self.whole.get(size):
            return graph(packed)
        return self._runner(InputBatch.upload(packed, size, self._runner.requests.device))

    def split_step(self, size: StepSize, packed: Tensor) -> SplitStep:
        if graphs := self.split.get(size):
            graphs.packed.copy_(packed, non_blocking=True)
            return graphs
        runner = self._runner
        assert isinstance(runner, ModelRunner)
        return EagerSplitStep(runner, InputBatch.upload(packed, size, runner.requests.device))
