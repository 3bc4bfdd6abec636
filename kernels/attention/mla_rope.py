"""MLA's RoPE, fused with the latent's RMSNorm and the write to the KV cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.attention.fp8_kv import store_rounded, write_slots
from outrider.kernels.dispatch import Op
from outrider.kernels.norm import add_rms_norm, rms_normalize
from outrider.kernels.pdl import pdl_options, pdl_trigger_and_wait

_BLOCK_HEADS = 16


def _mla_rope_and_store_torch(
    raw_queries: Tensor,  # [num_tokens, num_heads, rotary_dim], a view
    raw_kv: Tensor,  # [num_tokens, latent_dim + rotary_dim], a view: the latent, then the RoPE key
    positions: Tensor,  # [num_tokens]
    slots: Tensor,  # [num_tokens]
    cos_sin: Tensor,  # [max_positions, 2, rotary_dim / 2] float32
    is_interleaved: bool,
    norm_weight: Tensor,  # [latent_dim]
    eps: float,
    kv: Tensor,  # [1, num_slots, 1, latent_dim + rotary_dim]
    queries: Tensor,  # [num_tokens, num_heads, latent_dim + rotary_dim]
) -> None:
    """Caches each normalized latent with its rotated key, and fills in the queries' RoPE part."""
    latent_dim = len(norm_weight)
    heads = torch.cat([raw_queries, raw_kv[:, None, latent_dim:]], dim=1).float()
    low, high = (heads[..., ::2], heads[..., 1::2]) if is_interleaved else heads.chunk(2, dim=-1)
    cos, sin = cos_sin.index_select(0, positions).chunk(2, dim=1)
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(raw_kv.dtype)
    latents, _ = add_rms_norm.twin(raw_kv[:, :latent_dim], None, norm_weight, eps)
    write_slots(kv[0, :, 0], slots, torch.cat([latents, rotated[:, -1]], dim=1))
    queries[..., latent_dim:] = rotated[:, :-1]


@triton.jit
def _rotate(
    src: tl.tensor,  # [heads, 1] pointers
    dst: tl.tensor,  # [heads, 1] pointers
    exists: tl.tensor,
    angles_ptr: tl.tensor,
    IS_INTERLEAVED: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    pairs = tl.arange(0, BLOCK_HALF)[None, :]
    inside = exists & (pairs < HALF)
    lows = src + (2 * pairs if IS_INTERLEAVED else pairs)
    low = tl.load(lows, inside).to(tl.float32)
    high = tl.load(lows + (1 if IS_INTERLEAVED else HALF), inside).to(tl.float32)
    cos = tl.load(angles_ptr + pairs, pairs < HALF)
    sin = tl.load(angles_ptr + HALF + pairs, pairs < HALF)
    dtype = src.dtype.element_ty
    store_rounded(dst + pairs, (low * cos - high * sin).to(dtype), inside)
    store_rounded(dst + HALF + pairs, (high * cos + low * sin).to(dtype), inside)


@triton.jit(do_not_specialize=["query_stride", "kv_stride"])
def _mla_rope_and_store_kernel(
    raw_queries_ptr: tl.tensor,
    raw_kv_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    query_stride: int,
    head_stride: int,
    kv_stride: int,
    eps: float,
    IS_INTERLEAVED: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_trigger_and_wait(USE_PDL)
    SLOT_SIZE: tl.constexpr = LATENT_DIM + 2 * HALF
    token = tl.program_id(0).to(tl.int64)
    angles_ptr = cos_sin_ptr + tl.load(positions_ptr + token) * 2 * HALF
    if tl.program_id(1) > 0:  # a block of query heads; program 0 writes the KV slot
        heads = ((tl.program_id(1) - 1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
        raw = raw_queries_ptr + token * query_stride + heads * head_stride
        rotated = queries_ptr + (token * NUM_HEADS + heads) * SLOT_SIZE + LATENT_DIM
        _rotate(raw, rotated, heads < NUM_HEADS, angles_ptr, IS_INTERLEAVED, HALF, BLOCK_HALF)
    else:
        src = raw_kv_ptr + token * kv_stride
        dst = kv_ptr + tl.load(slots_ptr + token) * SLOT_SIZE
        dims = tl.arange(0, BLOCK_LATENT)
        latent = tl.load(src + dims, dims < LATENT_DIM, other=0.0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(latent * latent) / LATENT_DIM + eps)
        weight = tl.load(norm_ptr + dims, dims < LATENT_DIM)
        store_rounded(dst + dims, rms_normalize(latent, inverse_rms, weight), dims < LATENT_DIM)
        key = tl.full([1, 1], LATENT_DIM, tl.int32)
        _rotate(src + key, dst + key, True, angles_ptr, IS_INTERLEAVED, HALF, BLOCK_HALF)


def _mla_rope_and_store_triton(
    raw_queries: Tensor,
    raw_kv: Tensor,
    positions: Tensor,
    slots: Tensor,
    cos_sin: Tensor,
    is_interleaved: bool,
    norm_weight: Tensor,
    eps: float,
    kv: Tensor,
    queries: Tensor,
) -> None:
    (num_tokens, num_heads, rotary_dim), latent_dim = raw_queries.shape, len(norm_weight)
    _mla_rope_and_store_kernel[(num_tokens, 1 + triton.cdiv(num_heads, _BLOCK_HEADS))](
        raw_queries,
        raw_kv,
        positions,
        slots,
        cos_sin,
        norm_weight,
        kv,
        queries,
        *raw_queries.stride()[:2],
        raw_kv.stride(0),
        eps,
        is_interleaved,
        num_heads,
        latent_dim,
        rotary_dim // 2,
        _BLOCK_HEADS,
        triton.next_power_of_2(latent_dim),
        triton.next_power_of_2(rotary_dim // 2),
        **pdl_options(queries),
    )


mla_rope_and_store = Op(_mla_rope_and_store_triton, _mla_rope_and_store_torch)
