"""The step sizes that get a CUDA graph. A step is padded to the smallest one that holds it."""

from collections.abc import Sequence

from outrider.configs.engine import EngineConfig
from outrider.workers.messages import Filters, StepSize

# 1,024, and a token for each padding chunk. Past that, a graph gains little on the GPU's own time.
MAX_GRAPH_CHUNK_TOKENS = 1040
_CHUNK_TOKENS = (128, 256, 512, MAX_GRAPH_CHUNK_TOKENS)


def decode_batch_sizes(max_rows: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 28, 32, 40... Padding adds a quarter at most from 16 on."""
    rows = {1, max_rows}
    for power in (2**exponent for exponent in range(1, max_rows.bit_length())):
        quarters = range(4) if power >= 16 else (0, 2)
        rows |= {min(power + power * quarter // 4, max_rows) for quarter in quarters}
    return sorted(rows)


def graph_sizes(config: EngineConfig, is_sharded: bool) -> list[StepSize]:
    """Smallest first; none if graphs are off. Steps that prefill are rarer, so get fewer sizes."""
    if config.device != "cuda" or config.settings.disable_cuda_graph:
        return []
    sizes: list[StepSize] = []
    for shape, max_rows in config.tree_shapes.max_rows.items():
        # With a sharded LM head, what the ranks must exchange depends on the filters.
        for filters in Filters if is_sharded else [Filters.ANY]:
            sizes += (StepSize(shape, n, filters=filters) for n in decode_batch_sizes(max_rows))
        powers = (2**exponent for exponent in range(max_rows.bit_length()))
        coarse = {0, max_rows, *(n for n in powers if n * shape.size >= 32)}
        for tokens in _CHUNK_TOKENS:
            sizes += (StepSize(shape, n, max(tokens // 64, 4), tokens, tokens) for n in coarse)
            if tokens > config.chunked_prefill_size:
                break
    return sorted(sizes, key=lambda size: (size.num_tokens, size.num_chunk_tokens))


def split_sizes(sizes: Sequence[StepSize]) -> list[StepSize]:
    """Those that are also captured in two parts. Fewer have prompts, to shorten the start-up."""
    chunk_tokens = (0, 256, max((size.num_chunk_tokens for size in sizes), default=0))
    return [size for size in sizes if size.num_chunk_tokens in chunk_tokens]
