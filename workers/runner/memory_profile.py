"""The memory that activations and CUDA graphs need, which the KV cache must leave free."""

from collections.abc import Sequence

import torch

from outrider.configs.engine import EngineConfig
from outrider.workers.kv_cache.sizing import GIB, how_to_shrink_steps
from outrider.workers.messages import StepSize
from outrider.workers.out_of_memory import explain_oom
from outrider.workers.runner.graph_sizes import split_sizes
from outrider.workers.runner.model_runner import AnyRunner, ModelRunner, dummy_run

_BYTES_PER_GRAPH = 4 * 2**20  # the driver's own, outside torch's allocator
_LIBRARY_BYTES = GIB // 2  # loaded kernels, cuBLAS's workspaces and the page tables


def working_bytes(config: EngineConfig, runner: AnyRunner, graph_sizes: Sequence[StepSize]) -> int:
    """Measured on a GPU, where running out is fatal, and estimated on a CPU."""
    tokens, max_rows = config.chunked_prefill_size, config.tree_shapes.max_rows
    sizes = [StepSize(shape, num_rows, 1, tokens, tokens) for shape, num_rows in max_rows.items()]
    if config.device == "cpu":
        model, num_tokens = config.model, max(size.num_tokens for size in sizes)
        activations = num_tokens * 4 * model.intermediate_size // config.topology.attn_tp_size
        return 4 * (activations + 4 * (num_tokens - tokens) * model.vocab_size)
    with explain_oom("the largest step", how_to_shrink_steps(config)):
        num_bytes = _LIBRARY_BYTES + max(_peak_bytes(runner, size) for size in sizes)
        if graph_sizes:
            num_graphs = len(graph_sizes) + len(split_sizes(graph_sizes))
            num_bytes += _peak_bytes(runner, graph_sizes[-1]) + _BYTES_PER_GRAPH * num_graphs
    if isinstance(runner, ModelRunner):  # the measured chunks had no prefix
        num_bytes += config.context_length * runner.target.workspace_bytes_per_key
    return num_bytes


def _peak_bytes(runner: AnyRunner, size: StepSize) -> int:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    dummy_run(runner, size)
    return torch.cuda.max_memory_reserved() - before
