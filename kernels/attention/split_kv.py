"""Split-KV (Flash-Decoding): several programs each take a range of a tile's keys.

Each writes a partial result and its log-sum-exp (LSE, in base 2), and the kernel here merges them.
A *work item* is one split of one tile of a sequence's queries. In a small batch every tile may have
the same number of splits. In a larger one, split_plan.py gives them out by the real lengths.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.attention.metadata import UNALIGNED, AttentionMetadata
from outrider.kernels.attention.split_plan import (
    MAX_SPLITS,
    MIN_KEYS,
    PLAN_COLUMNS,
    TileSizes,
    fits_split_plan,
    plan_splits,
)
from outrider.kernels.pdl import pdl_leave, pdl_options, pdl_trigger, pdl_wait

# For `do_not_specialize`: one compiled kernel serves every way to split.
SPLIT_ARGUMENTS = ("plan_ptr", "plan_state", "tiles_each", "num_splits")
_NO_PLAN, _OLD_PLAN, _NEW_PLAN = map(tl.constexpr, range(3))


class Splits(NamedTuple):
    """The work items of one launch, in the order in which the kernels take these arguments."""

    partials: Tensor  # [items of split tiles, num_kv_heads, pairs, head_dim] float32
    lse: Tensor  # [items of split tiles, num_kv_heads, pairs] float32
    plan: Tensor  # [num_items, PLAN_COLUMNS] int32, if `plan_state` says that there is one
    plan_state: int
    tiles_each: int  # these two are for every sequence, without a plan
    num_splits: int

    def num_items(self, metadata: AttentionMetadata) -> int:
        has_plan = self.plan_state != _NO_PLAN.value
        return len(self.plan) if has_plan else len(metadata) * self.tiles_each * self.num_splits


def split_keys(
    out: Tensor,  # [num_tokens, num_heads, head_dim]
    metadata: AttentionMetadata,
    sizes: TileSizes,
    may_plan: bool,
    window: int | None = None,
    shared_lengths: Tensor | None = None,  # [num_seqs]: keys that cascade attention has read
) -> Splits:
    num_tokens, _, head_dim = out.shape
    tiles_each = triton.cdiv(metadata.max_queries * sizes.group, sizes.pairs)
    if may_plan and window is None and fits_split_plan(metadata, sizes):  # a window evens them out
        key = (sizes, shared_lengths is None)
        is_new = key not in metadata.split_plans
        if is_new:
            metadata.split_plans[key] = plan_splits(metadata, sizes, num_tokens, shared_lengths)
        plan, state = metadata.split_plans[key], _NEW_PLAN if is_new else _OLD_PLAN
        num_splits, num_partials = 0, sizes.max_split_items
    else:
        num_tiles = len(metadata) * tiles_each
        num_splits = min(max(sizes.num_programs // (num_tiles * sizes.num_kv_heads), 1), MAX_SPLITS)
        if window is not None:
            num_splits = min(num_splits, triton.cdiv(window, MIN_KEYS.value))
        plan, state = metadata.rows, _NO_PLAN
        num_partials = num_tiles * num_splits if num_splits > 1 else 1
    lse = out.new_empty(num_partials, sizes.num_kv_heads, sizes.pairs, dtype=torch.float32)
    partials = lse.new_empty(*lse.shape, head_dim)
    return Splits(partials, lse, plan, state.value, tiles_each, num_splits)


class Item(NamedTuple):
    seq: tl.tensor
    start: tl.tensor  # the sequence's first token
    num_queries: tl.tensor
    prefix_length: tl.tensor
    tile: tl.tensor  # in a spare item, it may be past the queries
    split: tl.tensor  # or this may be past the splits
    num_splits: tl.tensor


@triton.jit
def load_item(
    number: tl.tensor,
    layout: tl.tuple,  # the last four of `Splits`
    cu_seqlens_ptr: tl.tensor,
    prefix_lengths_ptr: tl.tensor,
    USE_PDL: tl.constexpr,
) -> Item:
    """Opens a kernel. The metadata is older than the projections, so only a new plan is awaited."""
    plan_ptr, plan_state, tiles_each, num_splits = layout
    if plan_state == _NEW_PLAN:
        pdl_wait(USE_PDL)
    pdl_trigger(USE_PDL)
    if plan_state == _NO_PLAN:
        seq, split = number // num_splits // tiles_each, number % num_splits
        # Last tiles first: in a prefill they have the most keys.
        tile = tiles_each - 1 - number // num_splits % tiles_each
    else:
        row_ptr = plan_ptr + number * PLAN_COLUMNS
        seq, tile = tl.load(row_ptr), tl.load(row_ptr + 1)
        split, num_splits = tl.load(row_ptr + 2), tl.load(row_ptr + 3)
    start = tl.load(cu_seqlens_ptr + seq)
    num_queries = tl.load(cu_seqlens_ptr + seq + 1) - start
    prefix_length = tl.load(prefix_lengths_ptr + seq)
    num_splits = tl.minimum(num_splits, (prefix_length + num_queries) // MIN_KEYS + 1)
    return Item(seq, start, num_queries, prefix_length, tile, split, num_splits)


@triton.jit
def store_attended(
    state: tl.tuple,
    out_ptrs: tl.tensor,  # [pairs]: of each pair's head
    exists: tl.tensor,  # [pairs]
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    is_split: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> None:
    """Ends a program, whose id must be its item times the number of KV heads, plus its KV head."""
    acc, exp_sum, max_score = state
    exp_sum = tl.maximum(exp_sum, 1.0)  # 0 where the split held no visible key
    attended, dims = acc / exp_sum[:, None], tl.arange(0, acc.shape[1])[None, :]
    inside = exists[:, None] & (dims < HEAD_DIM)
    if is_split:
        parts = tl.program_id(0) * acc.shape[0] + tl.arange(0, acc.shape[0])
        tl.store(lse_ptr + parts, max_score + tl.log2(exp_sum), exists)
        tl.store(partials_ptr + parts[:, None] * HEAD_DIM + dims, attended, inside)
    else:
        tl.store(out_ptrs[:, None] + dims, attended, inside)


@triton.jit(do_not_specialize=[*SPLIT_ARGUMENTS, *UNALIGNED])
def _merge_splits_kernel(
    out_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    prefix_lengths_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    plan_ptr: tl.tensor,
    plan_state: int,
    tiles_each: int,
    num_splits: int,
    block_pairs: int,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    # In a plan, exactly one of a split tile's first two items has an even number.
    place, kv_head = tl.program_id(0), tl.program_id(1)
    number = tl.program_id(2) * tl.where(plan_state == _NO_PLAN, num_splits, 2)
    state = tl.minimum(plan_state, _OLD_PLAN)  # attention has waited for it
    layout = (plan_ptr, state, tiles_each, num_splits)
    item = load_item(number, layout, cu_seqlens_ptr, prefix_lengths_ptr, USE_PDL)
    pair, count = item.tile * block_pairs + place, item.num_splits
    if (pair >= item.num_queries * GROUP) | (count == 1) | (item.split > 1):
        pdl_leave(USE_PDL)
        return
    pdl_wait(USE_PDL)

    splits, dims = tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_DIM)
    parts = ((number - item.split + splits) * NUM_KV_HEADS + kv_head) * block_pairs + place
    lse = tl.load(lse_ptr + parts, splits < count, other=-float("inf"))
    inside = (splits < count)[:, None] & (dims < HEAD_DIM)[None, :]
    partials = tl.load(partials_ptr + parts[:, None] * HEAD_DIM + dims[None, :], inside, other=0.0)
    weights = tl.exp2(lse - tl.max(lse))
    merged = tl.sum(partials * weights[:, None], 0) / tl.sum(weights)
    token = (item.start + pair // GROUP).to(tl.int64)
    head = (token * NUM_KV_HEADS + kv_head) * GROUP + pair % GROUP
    tl.store(out_ptr + head * HEAD_DIM + dims, merged, dims < HEAD_DIM)


def merge_splits(splits: Splits, metadata: AttentionMetadata, out: Tensor) -> None:
    """Fills `out` for the tiles that were split. The others have written it themselves."""
    if splits.num_splits == 1:
        return
    num_items, num_kv_heads, block_pairs, head_dim = splits.partials.shape
    group = out.shape[1] // num_kv_heads
    num_places = min(block_pairs, metadata.max_queries * group)
    is_many = not splits.num_splits and head_dim <= 128  # small programs, so that all fit at once
    _merge_splits_kernel[num_places, num_kv_heads, triton.cdiv(num_items, splits.num_splits or 2)](
        out,
        metadata.cu_seqlens,
        metadata.prefix_lengths,
        *splits,
        block_pairs,
        num_kv_heads,
        group,
        head_dim,
        max(triton.next_power_of_2(head_dim), 16),
        MAX_SPLITS,
        num_warps=2 if is_many else 4,
        **pdl_options(out),
    )
