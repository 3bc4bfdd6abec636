"""The FP8 KV cache: e4m3 values, with one scale for a layer's keys and one for its values.

The RoPE kernels round what they store, and values past the range saturate. The attention kernels
upcast what they load. Their caller folds the keys' scale into the softmax scale, and multiplies the
output by the values' scale.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.gemm.fp8_split import round_as_e4m3
from outrider.kernels.gemm.fp8_weights import E4M3

_LARGEST = tl.constexpr(448.0)  # of e4m3


@triton.jit
def in_compute_type(queries: tl.tensor, kv_ptr: tl.tensor) -> tl.tensor:
    """FP8 becomes float16 in one instruction, and bfloat16 in three, so the queries give way."""
    if kv_ptr.dtype.element_ty == tl.float8e4nv and queries.dtype == tl.bfloat16:
        queries = queries.to(tl.float16)
    return queries


def write_slots(
    plane: Tensor,  # [num_slots, ...]: the keys or the values, in the type of `values` or in FP8
    slots: Tensor,  # [num_tokens]
    values: Tensor,  # [num_tokens, ...]
    scale: float = 1.0,
) -> None:
    if plane.dtype == E4M3:
        rounded = (values.float() * (1 / scale)).clamp(-_LARGEST.value, _LARGEST.value).to(E4M3)
        plane, values = plane.view(torch.uint8), rounded.view(torch.uint8)
    plane.index_copy_(0, slots, values)


@triton.jit
def store_rounded(
    pointers: tl.tensor, x: tl.tensor, mask: tl.tensor, inverse_scale: float = 1.0
) -> None:
    """`write_slots` in a kernel. The scale applies only to FP8."""
    if pointers.dtype.element_ty == tl.float8e4nv:
        scaled = x.to(tl.float32) * inverse_scale
        scaled = tl.clamp(scaled, -_LARGEST, _LARGEST, propagate_nan=tl.PropagateNan.ALL)
        x = round_as_e4m3(scaled).to(tl.float8e4nv)
    tl.store(pointers, x, mask)
