"""Paged multi-head latent attention (MLA) with absorbed weights, under a causal or a tree mask.

A KV slot holds the compressed latent (kv_lora_rank) and then the RoPE key. The whole slot is every
attention head's key and the latent is every head's value, so one load serves both products. The two
parts are multiplied separately, since their total size is no power of two. *Pairs*, the tree mask
and split-KV are as in paged.py.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.attention.fp8_kv import in_compute_type
from outrider.kernels.attention.metadata import UNALIGNED, AttentionMetadata, load_slots
from outrider.kernels.attention.online_softmax import empty_softmax, update_softmax
from outrider.kernels.attention.split_kv import (
    SPLIT_ARGUMENTS,
    load_item,
    merge_splits,
    split_keys,
    store_attended,
)
from outrider.kernels.attention.split_plan import TileSizes
from outrider.kernels.dispatch import Op, has_large_shared_memory
from outrider.kernels.pdl import pdl_options, pdl_wait

_PROGRAMS_TO_FILL_GPU = 128  # the tiles are so large that each program takes a whole SM


def _mla_attention_torch(
    queries: Tensor,  # [num_tokens, num_heads, latent_dim + rotary_dim]
    kv: Tensor,  # [1, num_slots, 1, latent_dim + rotary_dim]
    metadata: AttentionMetadata,
    scale: float,
    out: Tensor,  # [num_tokens, num_heads, latent_dim]
) -> None:
    """Fills `out` for the tokens that `metadata` covers, whose KV is in the pool already."""
    for seq in metadata.sequences:
        cached = kv[0, :, 0].index_select(0, seq.key_slots).float()
        scores = queries[seq.tokens].float() @ cached.T  # [num_queries, num_heads, num_keys]
        scores.mul_(scale).masked_fill_(~seq.visible[:, None], -torch.inf)
        out[seq.tokens] = scores.softmax(2) @ cached[:, : out.shape[2]]


@triton.jit
def _load_parts(
    rows: tl.tensor,  # [rows] pointers
    exists: tl.tensor,
    LATENT_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_ROTARY: tl.constexpr,
) -> tl.tuple:
    """Loads the latent part and the RoPE part of queries or of KV slots."""
    dims, rope_dims = tl.arange(0, BLOCK_LATENT)[None, :], tl.arange(0, BLOCK_ROTARY)[None, :]
    rows, exists = rows[:, None], exists[:, None]
    return (
        tl.load(rows + dims, exists & (dims < LATENT_DIM), other=0.0),
        tl.load(rows + LATENT_DIM + rope_dims, exists & (rope_dims < ROTARY_DIM), other=0.0),
    )


@triton.jit(do_not_specialize=[*UNALIGNED, *SPLIT_ARGUMENTS, "num_earlier"])
def _mla_attention_kernel(
    queries_ptr: tl.tensor,
    kv_ptr: tl.tensor,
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
    num_earlier: int,
    max_pages: int,
    scale: float,
    PAGE_SIZE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_ROTARY: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    SLOT_SIZE: tl.constexpr = LATENT_DIM + ROTARY_DIM
    layout = (plan_ptr, plan_state, tiles_each, num_splits)
    item = load_item(tl.program_id(0), layout, cu_seqlens_ptr, prefix_lengths_ptr, USE_PDL)
    seq, start, num_queries, prefix_length, tile, split, count = item
    pdl_wait(USE_PDL)
    row_pages_ptr = pages_ptr + tl.load(rows_ptr + seq) * max_pages
    first_pair = tile * BLOCK_PAIRS
    if (first_pair >= num_queries * NUM_HEADS) | (split >= count):
        return

    pairs = first_pair + tl.arange(0, BLOCK_PAIRS)
    query_ids = pairs // NUM_HEADS
    exists = query_ids < num_queries
    flat_pairs = start.to(tl.int64) * NUM_HEADS + pairs
    queries, rope_queries = _load_parts(
        queries_ptr + flat_pairs * SLOT_SIZE,
        exists,
        LATENT_DIM,
        ROTARY_DIM,
        BLOCK_LATENT,
        BLOCK_ROTARY,
    )
    queries, rope_queries = in_compute_type(queries, kv_ptr), in_compute_type(rope_queries, kv_ptr)
    if ancestors_ptr is not None:
        ancestors = tl.load(ancestors_ptr + start + query_ids, exists, other=1)

    # Ancestors come before their descendants, so no query sees past its own index.
    num_seen = tl.minimum(tl.cdiv(first_pair + BLOCK_PAIRS, NUM_HEADS), num_queries)
    num_keys = prefix_length + num_earlier + num_seen
    keys_per_split = tl.cdiv(num_keys, count * BLOCK_KEYS) * BLOCK_KEYS
    end_key = tl.minimum((split + 1) * keys_per_split, num_keys)

    state = empty_softmax(BLOCK_PAIRS, BLOCK_LATENT)
    for first_key in range(split * keys_per_split, end_key, BLOCK_KEYS):
        indices = first_key + tl.arange(0, BLOCK_KEYS)
        is_key = indices < end_key
        cached = kv_ptr + load_slots(row_pages_ptr, indices, is_key, PAGE_SIZE) * SLOT_SIZE
        latents, rope_keys = _load_parts(
            cached, is_key, LATENT_DIM, ROTARY_DIM, BLOCK_LATENT, BLOCK_ROTARY
        )
        latents, rope_keys = latents.to(queries.dtype), rope_keys.to(queries.dtype)
        scores = tl.dot(queries, tl.trans(latents), input_precision="ieee")
        scores = tl.dot(rope_queries, tl.trans(rope_keys), scores, input_precision="ieee")
        in_tail = (indices - prefix_length)[None, :]
        if ancestors_ptr is None:
            visible = in_tail <= query_ids[:, None]
        else:
            visible = (in_tail < 0) | ((ancestors[:, None] >> (in_tail & 63)) & 1 != 0)
        scores = tl.where(visible & is_key[None, :], scores, -float("inf"))
        state = update_softmax(state, scores, latents, scale)
    out_ptrs = out_ptr + flat_pairs * LATENT_DIM
    store_attended(state, out_ptrs, exists, partials_ptr, lse_ptr, count > 1, LATENT_DIM)


def _mla_attention_triton(
    queries: Tensor, kv: Tensor, metadata: AttentionMetadata, scale: float, out: Tensor
) -> None:
    _, num_heads, latent_dim = out.shape
    rotary_dim, num_pairs = queries.shape[2] - latent_dim, metadata.max_queries * num_heads
    block_pairs, block_keys, num_stages = 16, 16, 1
    if queries.dtype != torch.float32 and has_large_shared_memory(queries.device):
        # A slot's load waits for its page number, so it takes five stages to keep two in flight.
        block_pairs, block_keys, num_stages = 16 if num_pairs <= 16 else 32, 32, 5

    sizes = TileSizes(1, num_heads, block_pairs, _PROGRAMS_TO_FILL_GPU)
    splits = split_keys(out, metadata, sizes, may_plan=True)
    _mla_attention_kernel[(splits.num_items(metadata),)](
        queries,
        kv,
        out,
        *splits,
        *metadata.tensors,
        metadata.num_earlier,
        metadata.table.pages.shape[1],
        math.log2(math.e) * scale,
        metadata.table.page_size,
        num_heads,
        latent_dim,
        rotary_dim,
        *(max(triton.next_power_of_2(dim), 16) for dim in (latent_dim, rotary_dim)),
        block_pairs,
        block_keys,
        num_stages=num_stages,
        num_warps=8,
        **pdl_options(out),
    )
    merge_splits(splits, metadata, out)


mla_attention = Op(_mla_attention_triton, _mla_attention_torch)
