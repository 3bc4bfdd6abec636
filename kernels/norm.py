"""RMSNorm, fused with the residual add, or with the concatenation that EAGLE-3 and MTP need."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.dispatch import Op
from outrider.kernels.pdl import pdl_options, pdl_trigger, pdl_wait


def _add_rms_norm_torch(
    x: Tensor,  # [num_tokens, size]
    residual: Tensor | None,  # [num_tokens, size]
    weight: Tensor,  # [size]; if it is float32, only the result is rounded
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Returns the norm of x + residual, and that sum. Unlike vLLM's, it changes neither input."""
    new_residual = x if residual is None else x + residual
    x32 = new_residual.float()
    normed = x32 * (x32 * x32).mean(-1, keepdim=True).add_(eps).rsqrt_()
    return (normed.to(weight.dtype) * weight).to(x.dtype), new_residual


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
    new_residual_ptr: tl.tensor,
    eps: float,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_trigger(USE_PDL)
    columns = tl.arange(0, BLOCK)
    inside = columns < SIZE
    offsets = tl.program_id(0).to(tl.int64) * SIZE + columns
    weight = tl.load(weight_ptr + columns, inside)
    pdl_wait(USE_PDL)
    x = tl.load(x_ptr + offsets, inside, other=0.0)
    if residual_ptr is not None:
        x += tl.load(residual_ptr + offsets, inside, other=0.0)
        tl.store(new_residual_ptr + offsets, x, inside)
    x = x.to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(x * x) / SIZE + eps)
    tl.store(out_ptr + offsets, rms_normalize(x, inverse_rms, weight), inside)


def _add_rms_norm_triton(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    num_tokens, size = x.shape
    out = torch.empty_like(x)
    new_residual = x if residual is None else torch.empty_like(x)
    block = triton.next_power_of_2(size)
    _add_rms_norm_kernel[(num_tokens,)](
        x,
        residual,
        weight,
        out,
        new_residual,
        eps,
        size,
        block,
        num_warps=4 if block <= 2048 else 8,
        **pdl_options(x),
    )
    return out, new_residual


def _concat_norms_torch(
    left: Tensor,  # [num_tokens, size]
    right: Tensor,  # [num_tokens, size]
    left_weight: Tensor,  # [size]
    right_weight: Tensor,  # [size]
    eps: float,
) -> Tensor:
    """Normalizes each input and concatenates them: [num_tokens, 2 * size]."""
    sides = ((left, left_weight), (right, right_weight))
    return torch.cat([_add_rms_norm_torch(x, None, weight, eps)[0] for x, weight in sides], dim=1)


@triton.jit
def _concat_norms_kernel(
    left_ptr: tl.tensor,
    right_ptr: tl.tensor,
    left_weight_ptr: tl.tensor,
    right_weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: float,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_trigger(USE_PDL)
    token, side = tl.program_id(0).to(tl.int64), tl.program_id(1)
    x_ptr, weight_ptr = left_ptr, left_weight_ptr
    if side == 1:
        x_ptr, weight_ptr = right_ptr, right_weight_ptr
    columns = tl.arange(0, BLOCK)
    inside = columns < SIZE
    weight = tl.load(weight_ptr + columns, inside)
    pdl_wait(USE_PDL)
    x = tl.load(x_ptr + token * SIZE + columns, inside, other=0.0).to(tl.float32)
    normed = rms_normalize(x, tl.rsqrt(tl.sum(x * x) / SIZE + eps), weight)
    tl.store(out_ptr + (2 * token + side) * SIZE + columns, normed, inside)


def _concat_norms_triton(
    left: Tensor, right: Tensor, left_weight: Tensor, right_weight: Tensor, eps: float
) -> Tensor:
    num_tokens, size = left.shape
    out, block = left.new_empty(num_tokens, 2 * size), triton.next_power_of_2(size)
    _concat_norms_kernel[(num_tokens, 2)](
        left, right, left_weight, right_weight, out, eps, size, block, **pdl_options(left)
    )
    return out


add_rms_norm = Op(_add_rms_norm_triton, _add_rms_norm_torch)
concat_norms = Op(_concat_norms_triton, _concat_norms_torch)
