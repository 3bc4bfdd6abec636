"""Warm-up: every Triton kernel is compiled at start-up, so that none compiles while serving."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from typing import Any

import torch
import triton

from outrider.configs.speculative.tree_shape import TreeShapeSet
from outrider.workers.batch.input_batch import InputBatch, pack_dummy
from outrider.workers.messages import Filters, StepSize
from outrider.workers.runner.cuda_graphs import capture
from outrider.workers.runner.model_runner import AnyRunner

_MAX_THREADS = 8  # the first stage of each compilation holds the GIL, so more gain nothing


def eager_sizes(
    tree_shapes: TreeShapeSet, max_rows: int, max_chunk_tokens: int, is_sharded: bool
) -> list[StepSize]:
    """Step sizes to warm up with. Steps that fit no graph run eagerly, with other kernels."""
    sizes = [StepSize(shape, 0, max_rows, max_rows, 1) for shape in tree_shapes.max_rows]
    # A lone prompt gives the LM head one row, which has a kernel of its own.
    sizes.append(StepSize(tree_shapes.largest, 0, 1, 8, 8))
    # Attention picks its tiles by the prompts' number and length.
    prompts = product({2, min(17, max_rows), max_rows}, (1, 8, 128, 1024))
    for count, length in (*prompts, (1, 32), (min(8, max_rows), 8)):
        if length <= max_chunk_tokens:
            num_tokens = max(min(count * length, max_chunk_tokens), count)
            sizes.append(StepSize(tree_shapes.largest, 0, count, num_tokens, length))
    if is_sharded:
        sizes += [replace(sizes[0], filters=each) for each in (Filters.NONE, Filters.SMALL_TOP_K)]
    return sizes


def catch_up_sizes(max_tokens: int) -> list[tuple[int, int]]:
    """The (count, length) of draft catch-ups to warm up with. No graph holds those either."""
    sizes = product((1, 17, 256), (1, 8, 24, 48, 128, 1024))
    return [(count, length) for count, length in sizes if count * length <= max_tokens]


def compile_kernels(runner: AnyRunner, graph_sizes: Sequence[StepSize]) -> None:
    """Compiles the kernels of a few graph sizes, which between them use nearly all."""
    few = [s for s in graph_sizes if s.num_trees in (1, 4, 32) and s.num_chunk_tokens in (0, 128)]
    batches = [InputBatch.unpack(pack_dummy(size, runner.requests), size) for size in few]
    compile_in_parallel(lambda: [runner(inputs) for inputs in batches])


def compile_in_parallel(work: Callable[[], object]) -> None:
    """Compiles the kernels of `work` without running it. Triton would take them one at a time."""
    missing = {}

    def skip(*, key: str, fn: Any, compile: dict[str, Any], **_: object) -> bool:
        missing[fn.name, key] = (fn.jit_function, compile["specialization_data"])
        return True

    # Under capture torch's own kernels do not run either, so none reads a skipped one's output.
    with triton.knobs.runtime.scope(), torch.cuda.stream(torch.cuda.Stream()):
        triton.knobs.runtime.jit_cache_hook = skip
        square = torch.ones(8, 8, device="cuda")
        square @ square  # cuBLAS sets itself up at its first use, which a capture would not allow
        capture(work)
    device = torch.cuda.current_device()

    def build(function: Any, specialization: str) -> object:
        torch.cuda.set_device(device)
        return function.preload(specialization).run  # which also builds its launcher

    with ThreadPoolExecutor(_MAX_THREADS) as pool:
        list(pool.map(lambda kernel: build(*kernel), missing.values()))
