"""Cascade attention: a prefix that several sequences share is read once for all their queries.

This kernel attends over the shared keys, and leaves partial results as split-KV does. paged.py then
attends over each sequence's own keys, and merges the two. If nothing is shared, every program here
returns at once.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.attention.bundles import find_bundles
from outrider.kernels.attention.fp8_kv import in_compute_type
from outrider.kernels.attention.key_loop import attend_to_keys
from outrider.kernels.attention.metadata import MAX_SEQUENCES, UNALIGNED, AttentionMetadata
from outrider.kernels.attention.online_softmax import empty_softmax
from outrider.kernels.pdl import pdl_options, pdl_trigger_and_wait

_MIN_SEQUENCES = 8  # a smaller batch has little to gain, and would feel the launch
_NUM_PROGRAMS = 132  # one for each of an H100's SMs
_HEAD_DIM = 128  # with larger heads, merging would spill registers in every step
_MAX_SPLITS = 16
_BLOCK_PAIRS, _BLOCK_KEYS = 128, 64


class SharedPartials(NamedTuple):
    """What the shared keys give. It is written only for sequences whose `lengths` is not 0."""

    lengths: Tensor  # [num_seqs] int32
    partials: Tensor  # [num_seqs, max_queries, num_heads, num_splits, head_dim] float32
    lse: Tensor  # [num_seqs, max_queries, num_heads, num_splits] float32


@triton.jit(do_not_specialize=[*UNALIGNED, "num_seqs", "max_queries", "bundle_size", "num_splits"])
def _shared_prefix_kernel(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    members_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    num_seqs: int,
    max_queries: int,
    bundle_size: int,
    num_splits: int,
    max_pages: int,
    scale: float,
    PAGE_SIZE: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SEQS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_trigger_and_wait(USE_PDL)
    NUM_HEADS: tl.constexpr = NUM_KV_HEADS * GROUP
    seqs, pairs = tl.arange(0, BLOCK_SEQS), tl.arange(0, BLOCK_PAIRS)
    is_first = tl.load(members_ptr + seqs * bundle_size, seqs < num_seqs, other=-1) == seqs
    is_first &= tl.load(lengths_ptr + seqs, seqs < num_seqs, other=0) > 0
    num_bundles = tl.sum(is_first.to(tl.int32))
    places, query_ids = pairs // GROUP // max_queries, pairs // GROUP % max_queries
    dims = tl.arange(0, HEAD_DIM)[None, :]

    # Only the device knows how many bundles there are, so the programs take tiles in turn.
    tiles_each = NUM_KV_HEADS * num_splits
    for tile in range(tl.program_id(0), num_bundles * tiles_each, tl.num_programs(0)):
        first = tl.sum((tl.cumsum(is_first.to(tl.int32)) <= tile // tiles_each).to(tl.int32))
        kv_head, split = tile % NUM_KV_HEADS, tile // NUM_KV_HEADS % num_splits
        members = tl.load(members_ptr + first * bundle_size + places, places < bundle_size, -1)
        tokens = tl.load(cu_seqlens_ptr + members, members >= 0, other=0) + query_ids
        exists = tokens < tl.load(cu_seqlens_ptr + members + 1, members >= 0, other=0)
        heads = kv_head * GROUP + pairs % GROUP
        offsets = (tokens.to(tl.int64) * NUM_HEADS + heads)[:, None] * HEAD_DIM + dims
        queries = in_compute_type(tl.load(queries_ptr + offsets, exists[:, None], 0.0), keys_ptr)

        length = tl.load(lengths_ptr + first)
        keys_per_split = tl.cdiv(length, num_splits * BLOCK_KEYS) * BLOCK_KEYS
        end_key = tl.minimum((split + 1) * keys_per_split, length)
        row_pages_ptr = pages_ptr + tl.load(rows_ptr + first) * max_pages
        kv_ptrs = (keys_ptr + kv_head * HEAD_DIM, values_ptr + kv_head * HEAD_DIM, row_pages_ptr)
        acc, exp_sum, max_score = attend_to_keys(
            empty_softmax(BLOCK_PAIRS, HEAD_DIM), queries, kv_ptrs, (), split * keys_per_split,
            end_key, scale, False, False, None, PAGE_SIZE, NUM_KV_HEADS * HEAD_DIM, HEAD_DIM,
            BLOCK_KEYS,
        )  # fmt: skip
        exp_sum = tl.maximum(exp_sum, 1.0)  # 0 where the split held no key
        parts = (members * max_queries + query_ids).to(tl.int64) * NUM_HEADS + heads
        parts = parts * num_splits + split
        tl.store(lse_ptr + parts, max_score + tl.log2(exp_sum), exists)
        partial_ptrs = partials_ptr + parts[:, None] * HEAD_DIM + dims
        tl.store(partial_ptrs, acc / exp_sum[:, None], exists[:, None])


def attend_to_shared_prefixes(
    queries: Tensor,  # [num_tokens, num_heads, head_dim], in 16 bits
    kv: Tensor,  # [2, num_slots, num_kv_heads, head_dim]
    metadata: AttentionMetadata,
    scale: float,
) -> SharedPartials | None:
    """None for a batch or a head size that would gain nothing."""
    (_, num_heads, head_dim), num_kv_heads, num_seqs = queries.shape, kv.shape[2], len(metadata)
    group = num_heads // num_kv_heads
    bundle_size = _BLOCK_PAIRS // (metadata.max_queries * group)
    if head_dim != _HEAD_DIM or bundle_size < 2 or not _MIN_SEQUENCES <= num_seqs <= MAX_SEQUENCES:
        return None
    if bundle_size not in metadata.bundles:
        metadata.bundles[bundle_size] = find_bundles(metadata, bundle_size, _BLOCK_KEYS)
    members, lengths = metadata.bundles[bundle_size]

    num_tiles = triton.cdiv(num_seqs, bundle_size) * num_kv_heads  # if all share one prefix
    num_splits = min(max(_NUM_PROGRAMS // num_tiles, 1), _MAX_SPLITS)
    parts = (num_seqs, metadata.max_queries, num_heads, num_splits)
    lse = queries.new_empty(parts, dtype=torch.float32)
    shared = SharedPartials(lengths, lse.new_empty(*parts, head_dim), lse)
    _shared_prefix_kernel[(_NUM_PROGRAMS,)](
        queries,
        kv[0],
        kv[1],
        members,
        *shared,
        *metadata.tensors[:3],
        num_seqs,
        metadata.max_queries,
        bundle_size,
        num_splits,
        metadata.table.pages.shape[1],
        math.log2(math.e) * scale,
        metadata.table.page_size,
        num_kv_heads,
        group,
        head_dim,
        MAX_SEQUENCES,
        _BLOCK_PAIRS,
        _BLOCK_KEYS,
        num_stages=5,
        num_warps=8,
        **pdl_options(queries),
    )
    return shared
