"""The FP8 KV cache: e4m3 values, with one scale for a layer's keys and one for its values.

The attention kernels upcast what they load. The caller folds the keys' scale into the softmax
scale, and multiplies the output by the values' scale.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.dispatch import Op
from outrider.kernels.gemm.fp8_split import round_as_e4m3
from outrider.kernels.gemm.fp8_weights import E4M3
from outrider.kernels.pdl import pdl_options, pdl_trigger_and_wait

_LARGEST = tl.constexpr(448.0)  # of e4m3
_BLOCK = 1024


@triton.jit
def in_compute_type(queries: tl.tensor, kv_ptr: tl.tensor) -> tl.tensor:
    """FP8 becomes float16 in one instruction, and bfloat16 in three, so the queries give way."""
    if kv_ptr.dtype.element_ty == tl.float8e4nv and queries.dtype == tl.bfloat16:
        queries = queries.to(tl.float16)
    return queries


def _store_fp8_torch(
    fresh: Tensor,  # [num_planes, num_tokens, num_kv_heads, head_dim]
    slots: Tensor,  # [num_tokens]
    scales: tuple[float, float],  # of the keys and of the values
    kv: Tensor,  # [num_planes, num_slots, num_kv_heads, head_dim] e4m3
) -> None:
    """Values past the range saturate."""
    for values, scale, plane in zip(fresh, scales, kv, strict=False):
        rounded = (values.float() * (1 / scale)).clamp(-_LARGEST.value, _LARGEST.value).to(E4M3)
        plane.view(torch.uint8).index_copy_(0, slots, rounded.view(torch.uint8))


@triton.jit(do_not_specialize=["num_slots"])
def _store_fp8_kernel(
    fresh_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    num_slots: int,
    keys_factor: float,
    values_factor: float,
    SLOT_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_trigger_and_wait(USE_PDL)
    token, plane = tl.program_id(0), tl.program_id(1).to(tl.int64)
    columns = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    fresh_ptr += (plane * tl.num_programs(0) + token) * SLOT_SIZE
    x = tl.load(fresh_ptr + columns, columns < SLOT_SIZE, other=0.0).to(tl.float32)
    x *= tl.where(plane == 0, keys_factor, values_factor)
    x = round_as_e4m3(tl.clamp(x, -_LARGEST, _LARGEST, propagate_nan=tl.PropagateNan.ALL))
    kv_ptr += (plane * num_slots + tl.load(slots_ptr + token)) * SLOT_SIZE
    tl.store(kv_ptr + columns, x.to(tl.float8e4nv), columns < SLOT_SIZE)


def _store_fp8_triton(
    fresh: Tensor, slots: Tensor, scales: tuple[float, float], kv: Tensor
) -> None:
    num_planes, num_tokens, slot_size = fresh.flatten(2).shape
    factors = (1 / scale for scale in scales)
    _store_fp8_kernel[num_tokens, num_planes, triton.cdiv(slot_size, _BLOCK)](
        fresh, slots, kv, kv.shape[1], *factors, slot_size, _BLOCK, **pdl_options(fresh)
    )


store_fp8 = Op(_store_fp8_triton, _store_fp8_torch)
