"""Paged FlashAttention under a causal or a tree mask: one kernel for prefill, verify and draft.

The tree mask is one int64 per query and lengths stay on the device, so a CUDA graph needs no
planning on the host. A program's tile holds (query, attention head) *pairs* that share a KV head,
like FlashAttention-3's packed GQA, so a tree reads its prefix once for all its nodes. When the
tiles are too few to fill the GPU, the kernel runs split-KV. Long prefill chunks are gathered, and
go to contiguous.py or cudnn.py. Prefixes that sequences share go to cascade.py.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.attention.cascade import SharedPartials, attend_to_shared_prefixes
from outrider.kernels.attention.contiguous import (
    contiguous_attention,
    fits_contiguous_attention,
    masked_attention,
)
from outrider.kernels.attention.cudnn import cudnn_attention, fits_cudnn_attention
from outrider.kernels.attention.fp8_kv import in_compute_type
from outrider.kernels.attention.key_loop import attend_to_keys, prefetch_keys
from outrider.kernels.attention.metadata import UNALIGNED, AttentionMetadata, tree_depth
from outrider.kernels.attention.online_softmax import merge_softmax, start_softmax
from outrider.kernels.attention.options import AttentionOptions
from outrider.kernels.attention.paged_tiling import choose_tiling
from outrider.kernels.attention.split_kv import (
    SPLIT_ARGUMENTS,
    load_item,
    merge_splits,
    split_keys,
    store_attended,
)
from outrider.kernels.attention.split_plan import TileSizes
from outrider.kernels.dispatch import Op
from outrider.kernels.pdl import pdl_leave, pdl_options, pdl_wait

_COUNTS = ("num_earlier", "num_shared_splits", "max_queries")


def _gather(kv: Tensor, slots: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """The keys and the values: [num_keys, num_kv_heads, head_dim]."""
    return [plane.index_select(0, slots).to(dtype) for plane in kv]


def _paged_attention_torch(
    queries: Tensor,  # [num_tokens, num_heads, head_dim]
    kv: Tensor,  # [2, num_slots, num_kv_heads, head_dim]
    metadata: AttentionMetadata,
    options: AttentionOptions,
    out: Tensor,  # [num_tokens, num_heads, head_dim]
) -> None:
    """Fills `out` for the tokens that `metadata` covers, whose KV is in the pool already."""
    for seq in metadata.sequences:
        visible, slots = seq.visible, seq.key_slots
        visible = visible if options.is_causal else torch.ones_like(visible)
        if (window := options.window) is not None:
            ends = seq.positions[:1] - 1 if options.has_fixed_window else seq.positions
            # A node's index is past its position, but a tree is shallower than the window.
            visible = visible & (torch.arange(visible.shape[1]) > ends[:, None] - window)
            first = max(int(ends.min()) - window + 1, 0)
            visible, slots = visible[:, first:], slots[first:]
        keys, values = _gather(kv, slots, queries.dtype)
        out[seq.tokens] = masked_attention(queries[seq.tokens], keys, values, visible, options)


@triton.jit(do_not_specialize=[*UNALIGNED, *SPLIT_ARGUMENTS, *_COUNTS])
def _paged_attention_kernel(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    plan_ptr: tl.tensor,
    plan_state: int,
    tiles_each: int,
    num_splits: int,
    pages_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    prefix_lengths_ptr: tl.tensor,
    ancestors_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    shared_lengths_ptr: tl.tensor,
    shared_partials_ptr: tl.tensor,
    shared_lse_ptr: tl.tensor,
    num_shared_splits: int,
    num_earlier: int,
    max_queries: int,
    max_pages: int,
    scale: float,
    WINDOW: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
    HAS_FIXED_WINDOW: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each KV head
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    IS_TREE: tl.constexpr = ancestors_ptr is not None
    SLOT_SIZE: tl.constexpr = NUM_KV_HEADS * HEAD_DIM
    number, kv_head = tl.program_id(0) // NUM_KV_HEADS, tl.program_id(0) % NUM_KV_HEADS
    layout = (plan_ptr, plan_state, tiles_each, num_splits)
    item = load_item(number, layout, cu_seqlens_ptr, prefix_lengths_ptr, USE_PDL)
    seq, start, num_queries, prefix_length, tile, split, count = item
    row_pages_ptr = pages_ptr + tl.load(rows_ptr + seq) * max_pages
    first_pair = tile * BLOCK_PAIRS
    if (first_pair >= num_queries * GROUP) | (split >= count):
        pdl_leave(USE_PDL)
        return

    first_position = prefix_length if IS_TREE else prefix_length + first_pair // GROUP
    if HAS_FIXED_WINDOW and WINDOW is not None:
        first_position = prefix_length - 1
    # Ancestors come before their descendants, so no query sees past its own index.
    num_seen = tl.minimum(tl.cdiv(first_pair + BLOCK_PAIRS, GROUP), num_queries)
    if not IS_CAUSAL:
        num_seen = num_queries
    first_key, end_key = 0, prefix_length + num_earlier + num_seen
    if shared_lengths_ptr is not None:
        pdl_wait(USE_PDL)
        shared_length = tl.load(shared_lengths_ptr + seq)
        first_key = shared_length
    if WINDOW is not None:
        # Load no earlier key: its page may be another request's by now, and hold anything.
        first_key = tl.maximum(first_position - WINDOW + 1, 0)
    keys_per_split = tl.cdiv(end_key - first_key, count * BLOCK_KEYS) * BLOCK_KEYS
    first_key += split * keys_per_split
    end_key = tl.minimum(first_key + keys_per_split, end_key)
    kv_ptrs = (keys_ptr + kv_head * HEAD_DIM, values_ptr + kv_head * HEAD_DIM, row_pages_ptr)
    prefetch_keys(kv_ptrs, first_key, end_key, PAGE_SIZE, SLOT_SIZE, BLOCK_DIM, BLOCK_KEYS, USE_PDL)
    pdl_wait(USE_PDL)

    pairs = first_pair + tl.arange(0, BLOCK_PAIRS)
    query_ids, heads = pairs // GROUP, kv_head * GROUP + pairs % GROUP
    exists = query_ids < num_queries
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    inside = exists[:, None] & (dims < HEAD_DIM)
    offsets = ((start + query_ids).to(tl.int64) * NUM_KV_HEADS * GROUP + heads) * HEAD_DIM
    queries = tl.load(queries_ptr + offsets[:, None] + dims, inside, other=0.0)
    queries = in_compute_type(queries, keys_ptr)

    if IS_TREE:
        ancestors = tl.load(ancestors_ptr + start + query_ids, exists, other=1)
        positions = prefix_length + tree_depth(ancestors)
    else:
        positions = prefix_length + query_ids
        ancestors = positions if IS_CAUSAL else positions + num_queries  # the last key it may see
    if HAS_FIXED_WINDOW and WINDOW is not None:
        positions = tl.zeros_like(positions) + first_position
    # Whole blocks that every query sees need no mask.
    end_unmasked = first_key
    if WINDOW is None:
        num_unmasked = tl.maximum(tl.minimum(first_position, end_key) - first_key, 0)
        end_unmasked += num_unmasked // BLOCK_KEYS * BLOCK_KEYS

    state = start_softmax(sinks_ptr, heads, split == 0, BLOCK_DIM)
    mask_inputs = (prefix_length, positions, ancestors)
    bounds = (first_key, end_unmasked, end_key)
    for masked in tl.static_range(2):
        state = attend_to_keys(
            state, queries, kv_ptrs, mask_inputs, bounds[masked], bounds[masked + 1], scale, masked,
            IS_TREE, WINDOW, PAGE_SIZE, SLOT_SIZE, HEAD_DIM, BLOCK_KEYS,
        )  # fmt: skip
    if shared_lengths_ptr is not None:
        parts = (seq * max_queries + query_ids).to(tl.int64) * NUM_KV_HEADS * GROUP + heads
        for index in range(tl.where((shared_length > 0) & (split == 0), num_shared_splits, 0)):
            own = parts * num_shared_splits + index
            partial = tl.load(shared_partials_ptr + own[:, None] * HEAD_DIM + dims, inside, 0.0)
            state = merge_softmax(state, (partial, 1.0, tl.load(shared_lse_ptr + own, exists, 0.0)))
    store_attended(state, out_ptr + offsets, exists, partials_ptr, lse_ptr, count > 1, HEAD_DIM)


def _is_large(queries: Tensor) -> bool:
    """A model with a few small heads is so small that it would feel any extra launch."""
    _, num_heads, head_dim = queries.shape
    return head_dim >= 128 or num_heads >= 64


def _launch(
    queries: Tensor,
    kv: Tensor,
    metadata: AttentionMetadata,
    options: AttentionOptions,
    out: Tensor,
    shared: SharedPartials | None,
) -> None:
    _, num_heads, head_dim = queries.shape
    num_kv_heads = kv.shape[2]
    group = num_heads // num_kv_heads
    block_dim = max(triton.next_power_of_2(head_dim), 16)
    tiling = choose_tiling(queries, kv, metadata, len(queries) <= options.max_skinny_tokens)
    sizes = TileSizes(num_kv_heads, group, tiling.pairs, tiling.num_programs)
    shared_lengths = shared and shared.lengths
    splits = split_keys(out, metadata, sizes, _is_large(queries), options.window, shared_lengths)
    _paged_attention_kernel[(splits.num_items(metadata) * num_kv_heads,)](
        queries,
        kv[0],
        kv[1],
        out,
        *splits,
        *metadata.tensors,
        options.sinks,
        *(shared or (None, None, None)),
        shared.lse.shape[3] if shared else 0,
        metadata.num_earlier,
        metadata.max_queries,
        metadata.table.pages.shape[1],
        math.log2(math.e) * options.scale,
        options.window,
        options.is_causal,
        options.has_fixed_window,
        metadata.table.page_size,
        num_kv_heads,
        group,
        head_dim,
        block_dim,
        tiling.pairs,
        tiling.keys,
        num_stages=tiling.num_stages,
        num_warps=tiling.num_warps,
        **pdl_options(out),
    )
    merge_splits(splits, metadata, out)


def gathers_long_chunks(queries: Tensor) -> bool:
    return _is_large(queries) and fits_contiguous_attention(queries, queries.shape[2])


def _paged_attention_triton(
    queries: Tensor,
    kv: Tensor,
    metadata: AttentionMetadata,
    options: AttentionOptions,
    out: Tensor,
) -> None:
    scale, window, is_large = options.scale, options.window, gathers_long_chunks(queries)
    long_chunks, runs = metadata.by_length if is_large else ([], [metadata])
    for run in runs:
        can_share = is_large and window is None and len(queries) > options.max_skinny_tokens
        shared = attend_to_shared_prefixes(queries, kv, run, scale) if can_share else None
        _launch(queries, kv, run, options, out, shared)
    for tokens, slots in long_chunks:
        seen = slots if window is None else slots[-(tokens.stop - tokens.start + window - 1) :]
        keys, values = _gather(kv, seen, queries.dtype)
        if fits_cudnn_attention(tokens.stop - tokens.start, len(keys), keys.shape[2], options):
            cudnn_attention(queries[tokens], keys, values, scale, out[tokens])
        else:
            contiguous_attention.kernel(queries[tokens], keys, values, None, options, out[tokens])


paged_attention = Op(_paged_attention_triton, _paged_attention_torch)
