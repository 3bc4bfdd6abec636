"""CUDA graphs of the step, for a menu of sizes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .inputs import StepInputs, StepSize, pack
from .step import Step

MAX_GRAPH_CHUNK_TOKENS = 1024  # past this the GPU is the slower side, and a graph gains little
_CHUNK_TOKENS = (64, 128, 256, 512, MAX_GRAPH_CHUNK_TOKENS)


def graph_sizes(max_rows: int, max_chunk_tokens: int) -> list[StepSize]:
    """Finely spaced for decoding, which is most of the time; coarsely for steps with prompts."""
    fine, coarse = {1, max_rows}, {0, max_rows}
    for power in (2**exponent for exponent in range(1, max_rows.bit_length())):
        quarters = range(4) if power >= 16 else (0, 2)
        fine |= {min(power + power * quarter // 4, max_rows) for quarter in quarters}
        coarse.add(power)
    sizes = [StepSize(rows) for rows in fine]
    for tokens in _CHUNK_TOKENS:
        sizes += (StepSize(rows, max(tokens // 64, 4), tokens, tokens) for rows in coarse)
        if tokens > max_chunk_tokens:
            break
    return sorted(sizes, key=lambda size: (size.num_chunk_tokens, size.num_trees))


def idle_inputs(size: StepSize, step: Step) -> Tensor:
    """Packed inputs that are all padding: they touch only the scratch row and the scratch page."""
    packed = pack([], [], size, step.rows.scratch)
    return torch.tensor(packed, dtype=torch.int32, device=step.rows.device)


@dataclass(frozen=True)
class StepGraph:
    size: StepSize
    graph: torch.cuda.CUDAGraph
    packed: Tensor
    output: Tensor  # valid until any graph runs again, since they share their memory

    def __call__(self, packed: Tensor) -> Tensor:
        self.packed.copy_(packed, non_blocking=True)
        self.graph.replay()
        return self.output


def capture(step: Step, sizes: Sequence[StepSize]) -> list[StepGraph]:
    """A graph for each size, in the order given."""
    memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    graphs = []
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        # Largest first, so that the others fit in the memory that it leaves free.
        for size in reversed(sizes):
            packed, graph = idle_inputs(size, step), torch.cuda.CUDAGraph()
            inputs = StepInputs.unpack(packed, size)
            step(inputs)  # compiles kernels, which cannot happen during a capture
            graph.capture_begin(memory)
            output = step(inputs)
            graph.capture_end()
            graphs.append(StepGraph(size, graph, packed, output))
    stream.synchronize()
    torch.cuda.empty_cache()
    return graphs[::-1]
