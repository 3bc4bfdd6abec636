"""Residual add and RMSNorm in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dispatch import Op
from .overlap import hand_over, overlapped


def _add_rms_norm_torch(
    x: Tensor,  # [num_tokens, width]
    residual: Tensor | None,  # [num_tokens, width]
    weight: Tensor,  # [width]
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Returns the norm of the sum, and the sum. Neither input is changed."""
    stream = x if residual is None else x + residual
    wide = stream.float()
    normed = wide * (wide * wide).mean(-1, keepdim=True).add_(eps).rsqrt_()
    return normed.to(x.dtype) * weight, stream


@triton.jit
def rms_normalize(x: tl.tensor, inverse_rms: tl.tensor, weight: tl.tensor) -> tl.tensor:
    # Rounds before the weight, as transformers does.
    normed = (x * inverse_rms).to(weight.dtype).to(tl.float32)
    return (normed * weight.to(tl.float32)).to(weight.dtype)


@triton.jit
def _add_rms_norm_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stream_ptr: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    hand_over(OVERLAP)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    weight = tl.load(weight_ptr + columns, inside)
    x = tl.load(x_ptr + offsets, inside, other=0.0)
    if residual_ptr is not None:
        x += tl.load(residual_ptr + offsets, inside, other=0.0)
        tl.store(stream_ptr + offsets, x, inside)
    x = x.to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    tl.store(out_ptr + offsets, rms_normalize(x, inverse_rms, weight), inside)


def _add_rms_norm_triton(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    num_tokens, width = x.shape
    out = torch.empty_like(x)
    stream = x if residual is None else torch.empty_like(x)
    block = triton.next_power_of_2(width)
    _add_rms_norm_kernel[(num_tokens,)](
        x,
        residual,
        weight,
        out,
        stream,
        eps,
        width,
        block,
        num_warps=4 if block <= 2048 else 8,
        **overlapped(x),
    )
    return out, stream


add_rms_norm = Op(_add_rms_norm_triton, _add_rms_norm_torch)
