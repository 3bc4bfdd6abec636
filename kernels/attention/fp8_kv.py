"""The FP8 KV cache: e4m3 values, with one scale for a layer's keys and one for its values.

The RoPE kernels round what they store, and values past the range saturate. The attention kernels
upcast what they load. Their caller folds the keys' scale into the softmax scale, and multiplies the
output by the values' scale.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import target_info

from outrider.kernels.gemm.fp8_split import round_as_e4m3
from outrider.kernels.gemm.fp8_weights import E4M3

_LARGEST = tl.constexpr(448.0)  # of e4m3
_UPCAST_WORDS = tl.constexpr(
    "{ .reg .b32 t; .reg .b16 even, odd; prmt.b32 t, $2, 0, 0x3120; mov.b32 {even, odd}, t;"
    " cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd; }"
)


@triton.jit
def in_compute_type(queries: tl.tensor, kv_ptr: tl.tensor) -> tl.tensor:
    """FP8 becomes float16 in one instruction, and bfloat16 in three, so the queries give way."""
    if kv_ptr.dtype.element_ty == tl.float8e4nv and queries.dtype == tl.bfloat16:
        queries = queries.to(tl.float16)
    return queries


@triton.jit
def load_even_and_odd(
    ptr: tl.tensor,
    offsets: tl.tensor,  # [keys, 1]: of each head
    exists: tl.tensor,  # [keys, 1]
    HEAD_DIM: tl.constexpr,
) -> tl.tuple:
    """Loads heads' even dims and their odd dims in float16: [keys, HEAD_DIM / 2] each.

    Values are transposed on their way to the tensor cores. One instruction does that for a tile of
    16-bit words, but bytes would be loaded one by one, which is half of the loop's work.
    """
    words_ptrs = ptr.to(tl.pointer_type(tl.int16)) + offsets // 2
    words = tl.load(words_ptrs + tl.arange(0, HEAD_DIM // 2)[None, :], exists, 0)
    if target_info.is_cuda():
        even, odd = tl.inline_asm_elementwise(
            _UPCAST_WORDS, "=r,=r,r", [words], (tl.float16, tl.float16), is_pure=True, pack=2
        )
    else:
        even = words.to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
        odd = (words >> 8).to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
    return even, odd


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
