"""RoPE (NeoX style), fused with the optional QK-norm and the write to the paged KV cache."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.attention.fp8_kv import store_rounded, write_slots
from outrider.kernels.dispatch import Op
from outrider.kernels.norm import add_rms_norm, rms_normalize
from outrider.kernels.pdl import pdl_options, pdl_trigger, pdl_wait


class HeadNorms(NamedTuple):
    """QK-norm: RMSNorm over each query head and each key head, before the rotation."""

    query: Tensor  # [head_dim]
    key: Tensor  # [head_dim]
    eps: float
    norms_values: bool = False  # Gemma 4 also norms each value head, with no weight


def _rope_and_store_torch(
    qkv: Tensor,  # [num_tokens, num_heads + 2 * num_kv_heads, head_dim], with any token stride
    positions: Tensor,  # [num_tokens], written before the projection that made `qkv` (PDL)
    slots: Tensor,  # [num_tokens]
    cos_sin: Tensor,  # [max_positions, 2, rotary_dim / 2] float32; later dims are not rotated
    kv: Tensor | None,  # [2, num_slots, num_kv_heads, head_dim]; None if there are only queries
    norms: HeadNorms | None,
    kv_scales: tuple[float, float] = (1.0, 1.0),  # of the keys and the values in an FP8 cache
) -> Tensor:
    """Returns the rotated queries: [num_tokens, num_heads, head_dim]."""
    num_kv_heads = 0 if kv is None else kv.shape[2]
    num_heads = qkv.shape[1] - 2 * num_kv_heads
    heads, values = qkv.tensor_split([num_heads + num_kv_heads], dim=1)
    if norms is not None:
        queries, _ = add_rms_norm.twin(heads[:, :num_heads], None, norms.query, norms.eps)
        keys, _ = add_rms_norm.twin(heads[:, num_heads:], None, norms.key, norms.eps)
        heads = torch.cat([queries, keys], dim=1)
        if norms.norms_values:
            values, _ = add_rms_norm.twin(values, None, torch.ones(1), norms.eps)

    cos, sin = cos_sin.index_select(0, positions).chunk(2, dim=1)
    half = cos.shape[2]
    low, high, rest = heads.float().tensor_split([half, 2 * half], dim=-1)
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).to(qkv.dtype)
    if kv is not None:
        write_slots(kv[0], slots, rotated[:, num_heads:], kv_scales[0])
        write_slots(kv[1], slots, values, kv_scales[1])
    return rotated[:, :num_heads]


@triton.jit
def _norm_weights(norms: tl.tuple, offset: tl.tensor) -> tl.tensor:
    query_ptrs, key_ptrs, is_query, inside = norms
    return tl.where(
        is_query, tl.load(query_ptrs + offset, inside), tl.load(key_ptrs + offset, inside)
    )


@triton.jit
def _store_pairs(
    lows: tl.tensor,  # [heads, pairs] pointers
    gap: tl.tensor,
    halves: tl.tuple,
    mask: tl.tensor,
    inverse_scale: float = 1.0,
) -> None:
    store_rounded(lows, halves[0], mask, inverse_scale)
    store_rounded(lows + gap, halves[1], mask, inverse_scale)


@triton.jit
def _rope_and_store_kernel(
    qkv_ptr: tl.tensor,
    qkv_stride: int,
    positions_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    inverse_key_scale: float,
    inverse_value_scale: float,
    out_ptr: tl.tensor,
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    eps: float,
    NORMS_VALUES: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NUM_ANGLES: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_trigger(USE_PDL)
    HALF: tl.constexpr = HEAD_DIM // 2
    NUM_QK_HEADS: tl.constexpr = NUM_HEADS + NUM_KV_HEADS
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    pairs = tl.arange(0, BLOCK_HALF)[None, :]
    is_rotated = pairs < NUM_ANGLES
    dims, gap = pairs, HALF  # a pair's low dim, and the distance to its high one
    if NUM_ANGLES < HALF:  # the dims that are not rotated go in pairs too, with an angle of 0
        dims = tl.where(is_rotated, pairs, pairs + NUM_ANGLES)
        gap = tl.where(is_rotated, NUM_ANGLES, HALF - NUM_ANGLES)
    inside = (pairs < HALF) & (heads < NUM_QK_HEADS + NUM_KV_HEADS)
    is_query, is_value = heads < NUM_HEADS, heads >= NUM_QK_HEADS

    # The positions are older than the projection, so these need no wait.
    angles = cos_sin_ptr + tl.load(positions_ptr + token) * (2 * NUM_ANGLES) + pairs
    cos, sin = tl.load(angles, is_rotated), tl.load(angles + NUM_ANGLES, is_rotated)
    if NUM_ANGLES < HALF:
        cos, sin = tl.where(is_rotated, cos, 1.0), tl.where(is_rotated, sin, 0.0)
    if query_norm_ptr is not None:
        norms = (query_norm_ptr + dims, key_norm_ptr + dims, is_query, pairs < HALF)
        low_weights, high_weights = _norm_weights(norms, 0), _norm_weights(norms, gap)
    pdl_wait(USE_PDL)

    first_head = tl.load(slots_ptr + token) * NUM_KV_HEADS
    src = qkv_ptr + token * qkv_stride + heads * HEAD_DIM + dims
    raw_low = tl.load(src, inside, other=0.0).to(tl.float32)
    raw_high = tl.load(src + gap, inside, other=0.0).to(tl.float32)
    low, high = raw_low, raw_high
    if query_norm_ptr is not None:
        inverse_rms = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / HEAD_DIM + eps)
        low = rms_normalize(low, inverse_rms, low_weights).to(tl.float32)
        high = rms_normalize(high, inverse_rms, high_weights).to(tl.float32)
        if NORMS_VALUES:
            raw_low, raw_high = raw_low * inverse_rms, raw_high * inverse_rms

    # Three stores, since AMD's backend before Triton 3.9 cannot select between pointers.
    dtype = qkv_ptr.dtype.element_ty
    halves = ((low * cos - high * sin).to(dtype), (high * cos + low * sin).to(dtype))
    queries = out_ptr + (token * NUM_HEADS + heads) * HEAD_DIM + dims
    _store_pairs(queries, gap, halves, inside & is_query)
    if NUM_KV_HEADS:
        offsets, is_key = (first_head + heads - NUM_HEADS) * HEAD_DIM + dims, ~is_query & ~is_value
        _store_pairs(keys_ptr + offsets, gap, halves, inside & is_key, inverse_key_scale)
        offsets -= NUM_KV_HEADS * HEAD_DIM
        halves = (raw_low.to(dtype), raw_high.to(dtype))
        _store_pairs(values_ptr + offsets, gap, halves, inside & is_value, inverse_value_scale)


def _rope_and_store_triton(
    qkv: Tensor,
    positions: Tensor,
    slots: Tensor,
    cos_sin: Tensor,
    kv: Tensor | None,
    norms: HeadNorms | None,
    kv_scales: tuple[float, float] = (1.0, 1.0),
) -> Tensor:
    num_tokens, num_all_heads, head_dim = qkv.shape
    num_kv_heads = 0 if kv is None else kv.shape[2]
    num_heads = num_all_heads - 2 * num_kv_heads
    out = qkv.new_empty(num_tokens, num_heads, head_dim)
    block_heads = 16
    _rope_and_store_kernel[(num_tokens, triton.cdiv(num_all_heads, block_heads))](
        qkv,
        qkv.stride(0),
        positions,
        slots,
        cos_sin,
        *((out, out) if kv is None else kv),
        *(1 / scale for scale in kv_scales),
        out,
        *(norms or (None, None, 0.0, False)),
        num_heads,
        num_kv_heads,
        head_dim,
        cos_sin.shape[2],
        block_heads,
        triton.next_power_of_2(head_dim // 2),
        **pdl_options(qkv),
    )
    return out


rope_and_store = Op(_rope_and_store_triton, _rope_and_store_torch)
