"""CUDA graph capture and replay. One graph holds a whole step, for one step size."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from outrider.workers.batch.input_batch import InputBatch, pack_dummy
from outrider.workers.messages import StepSize
from outrider.workers.runner.model_runner import AnyRunner, dummy_run

T = TypeVar("T")


def capture(work: Callable[[], T], pool: Any = None) -> tuple[torch.cuda.CUDAGraph, T]:
    """Captures `work` on the current stream, which must not be the default one.

    `torch.cuda.graph` would synchronize and empty the allocator's cache for every graph.
    """
    graph = torch.cuda.CUDAGraph()
    # Relaxed, since kernels that are new to this work are compiled and loaded meanwhile.
    graph.capture_begin(pool, capture_error_mode="relaxed")
    try:
        result = work()
    except BaseException:
        # Left open, it would fail the process's later use of the GPU. The first error says more.
        with suppress(RuntimeError):
            graph.capture_end()
        raise
    graph.capture_end()
    return graph, result


@dataclass(frozen=True)
class StepGraph:
    size: StepSize
    graph: torch.cuda.CUDAGraph
    packed: Tensor  # the graph's input
    output: Tensor  # valid until any graph runs again, since they share their memory

    def __call__(self, packed: Tensor) -> Tensor:
        self.packed.copy_(packed, non_blocking=True)
        self.graph.replay()
        return self.output


class GraphPool:
    """Captures graphs that share memory. All use one stream, as blocks are reused only there."""

    def __init__(self, memory: torch.cuda.MemPool | None = None) -> None:
        self._memory, self._stream = memory, torch.cuda.Stream()
        self._handle = memory.id if memory else torch.cuda.graph_pool_handle()

    def capture(self, work: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            return capture(work, self._handle)

    def capture_steps(self, runner: AnyRunner, sizes: Sequence[StepSize]) -> list[StepGraph]:
        """A graph for each size, in the order given, which must be smallest first."""
        graphs = []
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            # cuBLAS sets itself up for a stream at its first use, which a capture would not allow.
            dummy_run(runner, sizes[-1])
        self._stream.synchronize()
        # Largest first, so that the others fit in the memory that it leaves free.
        for size in reversed(sizes):
            packed = pack_dummy(size, runner.requests)
            graph, output = self.capture(partial(runner, InputBatch.unpack(packed, size)))
            graphs.append(StepGraph(size, graph, packed, output))
        return graphs[::-1]
