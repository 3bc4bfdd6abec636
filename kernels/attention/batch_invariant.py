"""Batch-invariant paged attention: a token's bits do not depend on its batch, chunk or tree.

Floating-point sums depend on their order, and paged.py splits the keys by the batch. Here the order
is tied to positions. Keys go in tiles that start at multiples of the tile size, tile t belongs to
split t % 8, each split is an online softmax over its tiles, and the splits are merged from first to
last. One program may take one split or all, with the same result. A masked key adds an exact zero.

A tree's nodes are stored side by side, but a node must meet its ancestors at their positions. So
the tiles that overlap the tree are gathered anew for each node. *Pairs* are as in paged.py.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.attention.fp8_kv import in_compute_type
from outrider.kernels.attention.metadata import UNALIGNED, AttentionMetadata, load_slots, tree_depth
from outrider.kernels.attention.online_softmax import (
    empty_softmax,
    merge_softmax,
    start_softmax,
    update_softmax,
)
from outrider.kernels.attention.options import AttentionOptions
from outrider.kernels.attention.paged import paged_attention
from outrider.kernels.dispatch import Op
from outrider.kernels.pdl import pdl_options, pdl_trigger_and_wait

_NUM_SPLITS = tl.constexpr(8)  # more than the tiles that one tree can overlap
_PROGRAMS_TO_FILL_GPU = 256


@triton.jit
def _add_tile(
    state: tl.tuple,
    queries: tl.tensor,  # [pairs, dims]
    kv: tl.tuple,  # the keys' and values' pointers, and the softmax scale
    slots: tl.tensor,  # [keys]
    exists: tl.tensor,  # [keys]
    visible: tl.tensor,  # [pairs, keys]
    SLOT_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tuple:
    keys_ptr, values_ptr, scale = kv
    dims = tl.arange(0, queries.shape[1])[None, :]
    offsets, inside = slots[:, None] * SLOT_SIZE + dims, exists[:, None] & (dims < HEAD_DIM)
    keys = tl.load(keys_ptr + offsets, inside, other=0.0).to(queries.dtype)
    values = tl.load(values_ptr + offsets, inside, other=0.0).to(queries.dtype)
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
    return update_softmax(state, tl.where(visible, scores, -float("inf")), values, 1.0)


@triton.jit
def _causal_mask(positions: tl.tensor, key_positions: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    distances = positions[:, None] - key_positions[None, :]
    visible = distances >= 0
    if WINDOW is not None:
        visible &= distances < WINDOW
    return visible


@triton.jit
def _next_tile(tile: tl.tensor, split: tl.tensor) -> tl.tensor:
    """The first tile from `tile` on that belongs to `split`."""
    return tile + (split + _NUM_SPLITS - tile % _NUM_SPLITS) % _NUM_SPLITS


@triton.jit
def _ancestors_at(ancestors: tl.tensor, depths: tl.tensor) -> tl.tensor:
    """The tree node at each of `depths`, on the path that the mask `ancestors` describes."""
    num_up_to = tl.cumsum(((ancestors >> tl.arange(0, 64).to(tl.int64)) & 1).to(tl.int32), 0)
    return tl.sum((num_up_to[None, :] <= depths[:, None]).to(tl.int32), 1)


@triton.jit(do_not_specialize=[*UNALIGNED, "max_queries"])
def _batch_invariant_attention_kernel(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stats_ptr: tl.tensor,  # each split's exp_sum and max_score; None if a program takes all splits
    pages_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    prefix_lengths_ptr: tl.tensor,
    ancestors_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    max_queries: int,
    max_pages: int,
    scale: float,
    WINDOW: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_trigger_and_wait(USE_PDL)
    IS_SPLIT: tl.constexpr = stats_ptr is not None
    SLOT_SIZE: tl.constexpr = NUM_KV_HEADS * HEAD_DIM
    first_pair = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_PAIRS
    kv_head, first_split = tl.program_id(1) % NUM_KV_HEADS, tl.program_id(1) // NUM_KV_HEADS
    seq = tl.program_id(2)
    start = tl.load(cu_seqlens_ptr + seq)
    num_queries = tl.load(cu_seqlens_ptr + seq + 1) - start
    prefix_length = tl.load(prefix_lengths_ptr + seq)
    row_pages_ptr = pages_ptr + tl.load(rows_ptr + seq) * max_pages
    if first_pair >= num_queries * GROUP:
        return

    pairs = first_pair + tl.arange(0, BLOCK_PAIRS)
    query_ids, heads = pairs // GROUP, kv_head * GROUP + pairs % GROUP
    exists, dims = query_ids < num_queries, tl.arange(0, BLOCK_DIM)[None, :]
    inside = exists[:, None] & (dims < HEAD_DIM)
    flat_heads = (start + query_ids).to(tl.int64) * NUM_KV_HEADS * GROUP + heads
    queries = tl.load(queries_ptr + flat_heads[:, None] * HEAD_DIM + dims, inside, other=0.0)
    queries = in_compute_type(queries, keys_ptr)

    first_query = first_pair // GROUP
    end_query = tl.minimum(tl.cdiv(first_pair + BLOCK_PAIRS, GROUP), num_queries)
    if ancestors_ptr is not None:
        tree_masks = tl.load(ancestors_ptr + start + query_ids, exists, 1)
        positions = prefix_length + tree_depth(tree_masks)
        first_position, end_key = prefix_length, prefix_length // BLOCK_KEYS * BLOCK_KEYS
    else:
        positions = prefix_length + query_ids
        first_position, end_key = prefix_length + first_query, prefix_length + end_query
    # Load no earlier key: its page may be another request's by now, and hold anything.
    first_key = 0 if WINDOW is None else tl.maximum(first_position - WINDOW + 1, 0)

    kv = (keys_ptr + kv_head * HEAD_DIM, values_ptr + kv_head * HEAD_DIM, scale)
    merged = empty_softmax(BLOCK_PAIRS, BLOCK_DIM)
    for split in range(first_split, first_split + (1 if IS_SPLIT else _NUM_SPLITS)):
        state = start_softmax(sinks_ptr, heads, split == 0, BLOCK_DIM)
        first_of_split = _next_tile(first_key // BLOCK_KEYS, split) * BLOCK_KEYS
        for first in range(first_of_split, end_key, _NUM_SPLITS * BLOCK_KEYS):
            at = first + tl.arange(0, BLOCK_KEYS)
            is_key = (at >= first_key) & (at < end_key)
            slots = load_slots(row_pages_ptr, at, is_key, PAGE_SIZE)
            visible = _causal_mask(positions, at, WINDOW)
            state = _add_tile(state, queries, kv, slots, is_key, visible, SLOT_SIZE, HEAD_DIM)

        if ancestors_ptr is not None:
            last = _next_tile(end_key // BLOCK_KEYS, split) * BLOCK_KEYS
            for node in range(first_query, tl.where(last <= tl.max(positions), end_query, 0)):
                at = last + tl.arange(0, BLOCK_KEYS)
                ancestors = tl.load(ancestors_ptr + start + node)
                is_key = (at >= first_key) & (at <= prefix_length + tree_depth(ancestors))
                indices = tl.minimum(at, prefix_length)
                indices += _ancestors_at(ancestors, at - prefix_length)
                slots = load_slots(row_pages_ptr, indices, is_key, PAGE_SIZE)
                visible = _causal_mask(positions, at, WINDOW) & (query_ids == node)[:, None]
                state = _add_tile(state, queries, kv, slots, is_key, visible, SLOT_SIZE, HEAD_DIM)
        merged = state if IS_SPLIT else merge_softmax(merged, state)

    acc, exp_sum, max_score = merged
    if IS_SPLIT:
        flat_heads = (seq * max_queries + query_ids).to(tl.int64) * NUM_KV_HEADS * GROUP + heads
        flat_heads = flat_heads * _NUM_SPLITS + first_split
        tl.store(stats_ptr + 2 * flat_heads, exp_sum, exists)
        tl.store(stats_ptr + 2 * flat_heads + 1, max_score, exists)
    else:
        acc /= tl.maximum(exp_sum, 1.0)[:, None]  # 0 where there is no query
    tl.store(out_ptr + flat_heads[:, None] * HEAD_DIM + dims, acc, inside)


@triton.jit(do_not_specialize=["cu_seqlens_ptr"])
def _merge_splits_in_order_kernel(
    partials_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    out_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_trigger_and_wait(USE_PDL)
    head, query, seq = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    num_heads, max_queries = tl.num_programs(0), tl.num_programs(1)
    token = tl.load(cu_seqlens_ptr + seq) + query
    if token >= tl.load(cu_seqlens_ptr + seq + 1):
        return
    dims, merged = tl.arange(0, BLOCK_DIM)[None, :], empty_softmax(1, BLOCK_DIM)
    first = ((seq * max_queries + query) * num_heads + head) * _NUM_SPLITS + tl.arange(0, 1)
    for split in tl.static_range(_NUM_SPLITS):
        part = first + split
        acc = tl.load(partials_ptr + part[:, None] * HEAD_DIM + dims, dims < HEAD_DIM, other=0.0)
        exp_sum, max_score = tl.load(stats_ptr + 2 * part), tl.load(stats_ptr + 2 * part + 1)
        merged = merge_softmax(merged, (acc, exp_sum, max_score))
    offsets = (token.to(tl.int64) * num_heads + head) * HEAD_DIM + dims
    tl.store(out_ptr + offsets, merged[0] / tl.maximum(merged[1], 1.0)[:, None], dims < HEAD_DIM)


def _batch_invariant_attention_triton(
    queries: Tensor,
    kv: Tensor,
    metadata: AttentionMetadata,
    options: AttentionOptions,
    out: Tensor,
) -> None:
    (_, num_heads, head_dim), num_kv_heads = queries.shape, kv.shape[2]
    group, block_dim = num_heads // num_kv_heads, max(triton.next_power_of_2(head_dim), 16)
    # A tile's shape decides the order of its sums, so it may depend on nothing but the model.
    needs_small_tiles = queries.dtype == torch.float32 or head_dim > 128
    block_pairs, block_keys, num_stages = (16, 32, 1) if needs_small_tiles else (64, 64, 2)
    num_tiles = triton.cdiv(metadata.max_queries * group, block_pairs)
    # Otherwise the compiler would choose where to use FMA, and differently in each variant.
    launch = {"enable_fp_fusion": False, **pdl_options(out)}

    partials, stats, num_programs = out, None, 1
    if num_tiles * num_kv_heads * len(metadata) < _PROGRAMS_TO_FILL_GPU:
        num_programs = _NUM_SPLITS.value
        parts = (len(metadata), metadata.max_queries, num_heads, num_programs)
        partials, stats = (out.new_empty(*parts, n, dtype=torch.float32) for n in (head_dim, 2))
    _batch_invariant_attention_kernel[(num_tiles, num_kv_heads * num_programs, len(metadata))](
        queries,
        kv[0],
        kv[1],
        partials,
        stats,
        *metadata.tensors,
        options.sinks,
        metadata.max_queries,
        metadata.table.pages.shape[1],
        math.log2(math.e) * options.scale,
        options.window,
        metadata.table.page_size,
        num_kv_heads,
        group,
        head_dim,
        block_dim,
        block_pairs,
        block_keys,
        num_stages=num_stages,
        **launch,
    )
    if stats is not None:
        _merge_splits_in_order_kernel[(num_heads, metadata.max_queries, len(metadata))](
            partials, stats, out, metadata.cu_seqlens, head_dim, block_dim, num_warps=1, **launch
        )


batch_invariant_attention = Op(_batch_invariant_attention_triton, paged_attention.twin)
