"""Plans split-KV by the batch's real lengths, so that no program has far more keys than the rest.

With as many splits for each, one long context among short ones would be read by a few programs
while the GPU waits. So would the cached prefix of a short prompt that is padded to a graph's size.
A kernel makes the plan inside the CUDA graph, once for all the layers.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.attention.metadata import MAX_SEQUENCES, UNALIGNED, AttentionMetadata
from outrider.kernels.pdl import pdl_options, pdl_trigger_and_wait

MAX_SPLITS = 32
MIN_KEYS = tl.constexpr(64)  # in a split
PLAN_COLUMNS = tl.constexpr(4)  # an item's sequence, tile, split and number of splits
_MIN_SEQUENCES = 4  # fewer have so many splits each that any one of them fills the GPU
_SLACK = 1.05  # so that sequences a little under the mean length are split like the others


class TileSizes(NamedTuple):
    num_kv_heads: int
    group: int  # query heads for each KV head
    pairs: int  # of a query and a head, in a tile
    num_programs: int  # that fill the GPU

    @property
    def share_divisor(self) -> float:
        """An item's fair share of the keys is all the tiles' keys over this."""
        return _SLACK * self.num_programs / self.num_kv_heads

    @property
    def max_split_items(self) -> int:
        return int(self.share_divisor)


def fits_split_plan(metadata: AttentionMetadata, sizes: TileSizes) -> bool:
    return _MIN_SEQUENCES <= len(metadata) <= MAX_SEQUENCES and sizes.max_split_items > 1


@triton.jit(do_not_specialize=[*UNALIGNED, "num_seqs", "group", "block_pairs", "spare_tile"])
def _plan_splits_kernel(
    plan_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    prefix_lengths_ptr: tl.tensor,
    shared_lengths_ptr: tl.tensor,
    num_seqs: int,
    group: int,
    block_pairs: int,
    spare_tile: int,
    share_divisor: float,
    MAX_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_trigger_and_wait(USE_PDL)
    item, seqs = tl.program_id(0), tl.arange(0, BLOCK)
    exists = seqs < num_seqs
    ends = tl.load(cu_seqlens_ptr + seqs + 1, exists, 0)
    num_queries = ends - tl.load(cu_seqlens_ptr + seqs, exists, 0)
    num_keys = tl.load(prefix_lengths_ptr + seqs, exists, 0) + num_queries
    if shared_lengths_ptr is not None:
        num_keys -= tl.load(shared_lengths_ptr + seqs, exists, 0)
    num_tiles = tl.cdiv(num_queries * group, block_pairs)
    share = tl.sum(num_tiles.to(tl.int64) * num_keys).to(tl.float64) / share_divisor
    num_splits = num_keys // tl.maximum(share.to(tl.int32) + 1, MIN_KEYS)
    num_splits = tl.minimum(tl.maximum(num_splits, 1), MAX_SPLITS)

    # The split tiles come first: they are the longest, and their items number the partial results.
    counts = num_tiles * num_splits
    split_counts = tl.where(num_splits > 1, counts, 0)
    whole_ends = tl.sum(split_counts) + tl.cumsum(counts - split_counts)
    places = item - tl.where(num_splits > 1, tl.cumsum(split_counts), whole_ends) + counts
    is_own = (places >= 0) & (places < counts)
    seq, place = tl.sum(tl.where(is_own, seqs, 0)), tl.sum(tl.where(is_own, places, 0))
    own_splits = tl.max(tl.where(is_own, num_splits, 1))
    tile = tl.min(tl.where(is_own, num_tiles - 1, spare_tile)) - place // own_splits  # last first

    row_ptr = plan_ptr + item * PLAN_COLUMNS
    tl.store(row_ptr, seq)
    tl.store(row_ptr + 1, tile)
    tl.store(row_ptr + 2, place % own_splits)
    tl.store(row_ptr + 3, own_splits)


def plan_splits(
    metadata: AttentionMetadata, sizes: TileSizes, num_tokens: int, shared_lengths: Tensor | None
) -> Tensor:
    """Returns [num_items, PLAN_COLUMNS] int32, for the most items that any lengths could need."""
    num_seqs = len(metadata)
    tiles_each = triton.cdiv(metadata.max_queries * sizes.group, sizes.pairs)
    max_tiles = min(num_seqs * tiles_each, num_tokens * sizes.group // sizes.pairs + num_seqs)
    plan = metadata.rows.new_empty(max_tiles + sizes.max_split_items, PLAN_COLUMNS.value)
    _plan_splits_kernel[(len(plan),)](
        plan,
        metadata.cu_seqlens,
        metadata.prefix_lengths,
        shared_lengths,
        num_seqs,
        sizes.group,
        sizes.pairs,
        tiles_each,
        sizes.share_divisor,
        MAX_SPLITS,
        MAX_SEQUENCES,
        **pdl_options(plan),
    )
    return plan
