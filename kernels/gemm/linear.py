"""GEMM for the few tokens of a decode step, which is bound by reading the weights.

Unlike cuBLAS, this kernel starts early (PDL) and prefetches weights into the L2 cache while the
small kernels before it leave memory idle. It also fuses SwiGLU. Larger batches go to cuBLAS,
and the smallest to matvec.py or skinny.py.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.activation import silu_and_mul, silu_mul
from outrider.kernels.dispatch import Op, has_large_shared_memory
from outrider.kernels.gemm.cpu_weights import CpuWeights
from outrider.kernels.gemm.matvec import matvec
from outrider.kernels.gemm.skinny import skinny_gemm
from outrider.kernels.pdl import pdl_options, pdl_prefetch_bytes, pdl_trigger, pdl_wait

_MAX_TOKENS = 64
_PREFETCH_BYTES = 8 * 2**20  # about what memory delivers during a norm


class LinearTiling(NamedTuple):
    outputs: int
    inputs: int
    num_stages: int


def _linear_torch(
    x: Tensor,  # [num_tokens, num_inputs]
    weight: Tensor | CpuWeights,  # [num_outputs, num_inputs]; if gated, the gate's rows, then up's
    bias: Tensor | None = None,
    is_gated: bool = False,
    max_skinny_tokens: int = 0,  # the most that go to skinny.py's kernel
) -> Tensor:
    out = weight.multiply(x, bias) if isinstance(weight, CpuWeights) else F.linear(x, weight, bias)
    return silu_mul(out) if is_gated else out


@triton.jit
def _accumulate(total: tl.tensor, x: tl.tensor, weights: tl.tensor) -> tl.tensor:
    # Tensor cores want 64 rows on the left, so the weights go there unless x has as many.
    if x.shape[0] < 64:
        total = tl.dot(weights, tl.trans(x), total)
    else:
        total = tl.dot(x, tl.trans(weights), total)
    return total


@triton.jit(do_not_specialize=["num_tokens", "num_prefetched"])
def _linear_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tokens: int,
    num_outputs: int,
    num_inputs: int,
    num_prefetched: int,
    IS_GATED: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    first_output = tl.program_id(0) * BLOCK_OUTPUTS
    up_offset = tl.cast(num_outputs, tl.int64) * num_inputs
    if USE_PDL:  # noqa: SIM102
        if num_prefetched > 0:
            # One piece of a row for each of the 128 threads.
            threads = tl.arange(0, 128)
            rows = tl.minimum(first_output + threads % BLOCK_OUTPUTS, num_outputs - 1).to(tl.int64)
            piece = num_prefetched // (128 // BLOCK_OUTPUTS)
            pieces = weight_ptr + rows * num_inputs + threads // BLOCK_OUTPUTS * piece
            pdl_prefetch_bytes(pieces, 2 * piece)
            if IS_GATED:
                pdl_prefetch_bytes(pieces + up_offset, 2 * piece)
    pdl_wait(USE_PDL)
    # Only after the wait, or one GEMM after another would start and crowd the running one.
    pdl_trigger(USE_PDL)

    tokens = tl.arange(0, BLOCK_TOKENS)[:, None]
    outputs = (first_output + tl.arange(0, BLOCK_OUTPUTS))[:, None]
    inputs = tl.arange(0, BLOCK_INPUTS)[None, :]
    x_ptrs = x_ptr + tokens * num_inputs + inputs
    weight_ptrs = weight_ptr + outputs.to(tl.int64) * num_inputs + inputs
    total = tl.zeros([BLOCK_TOKENS, BLOCK_OUTPUTS], tl.float32)
    if BLOCK_TOKENS < 64:
        total = tl.zeros([BLOCK_OUTPUTS, BLOCK_TOKENS], tl.float32)
    up_total = total
    for start in range(0, num_inputs, BLOCK_INPUTS):
        remains = inputs < num_inputs - start
        x = tl.load(x_ptrs + start, remains & (tokens < num_tokens), other=0.0)
        inside = remains & (outputs < num_outputs)
        total = _accumulate(total, x, tl.load(weight_ptrs + start, inside, other=0.0))
        if IS_GATED:
            ups = tl.load(weight_ptrs + up_offset + start, inside, other=0.0)
            up_total = _accumulate(up_total, x, ups)

    if bias_ptr is not None:
        own = tl.minimum(outputs if BLOCK_TOKENS < 64 else outputs.T, num_outputs - 1)
        total += tl.load(bias_ptr + own)
        if IS_GATED:
            up_total += tl.load(bias_ptr + num_outputs + own)
    out = total.to(out_ptr.dtype.element_ty)
    if IS_GATED:
        out = silu_and_mul(out, up_total.to(out.dtype))
    if BLOCK_TOKENS < 64:
        out = tl.trans(out)
    columns = first_output + tl.arange(0, BLOCK_OUTPUTS)[None, :]
    inside = (tokens < num_tokens) & (columns < num_outputs)
    tl.store(out_ptr + tokens * num_outputs + columns, out, inside)


def _tiling(block_tokens: int, num_outputs: int, num_inputs: int, is_gated: bool) -> LinearTiling:
    """Tuned on an H100, for a 135M, an 8B and a 27B model."""
    is_few = block_tokens == 16
    if num_inputs < 2048:
        if is_gated:
            return LinearTiling(64, 64, 6) if is_few else LinearTiling(32, 128, 5)
        return LinearTiling(16, 256, 4) if num_outputs <= 2048 else LinearTiling(64, 128, 3)
    if 4096 < num_inputs < 8192 and num_outputs > 8192:  # just over a whole number of waves
        if is_gated:
            return LinearTiling(64, 128, 6) if is_few else LinearTiling(64, 64, 3)
        return LinearTiling(64, 128, 5 if is_few else 3)
    # These fill an SM's shared memory. Smaller programs that start early pile up on the SMs
    # that are free first, and leave the others idle.
    if is_gated:
        return LinearTiling(64, 256, 3) if is_few else LinearTiling(64, 128, 3)
    if num_outputs > 4096:
        return LinearTiling(64, 128, 5)
    if is_few:
        return LinearTiling(16, 256, 7)
    return LinearTiling(32, 256, 6) if block_tokens == 32 else LinearTiling(32, 128, 8)


def fits_small_batch_gemm(x: Tensor) -> bool:
    is_plain = x.dtype != torch.float32 and x.shape[1] % 16 == 0
    return len(x) <= _MAX_TOKENS and is_plain and has_large_shared_memory(x.device)


def small_batch_gemm(
    x: Tensor, weight: Tensor, is_gated: bool, bias: Tensor | None = None
) -> Tensor:
    num_tokens, num_inputs = x.shape
    num_outputs = len(weight) // 2 if is_gated else len(weight)
    block_tokens = 16 if num_tokens <= 16 else 32 if num_tokens <= 32 else 64
    tiling = _tiling(block_tokens, num_outputs, num_inputs, is_gated)
    out = x.new_empty(num_tokens, num_outputs)
    num_prefetched = min(_PREFETCH_BYTES // (2 * len(weight)), num_inputs) // 64 * 64
    _linear_kernel[(triton.cdiv(num_outputs, tiling.outputs),)](
        x,
        weight,
        bias,
        out,
        num_tokens,
        num_outputs,
        num_inputs,
        num_prefetched,
        is_gated,
        block_tokens,
        tiling.outputs,
        tiling.inputs,
        num_stages=tiling.num_stages,
        **pdl_options(x),
    )
    return out


def _linear_triton(
    x: Tensor,
    weight: Tensor | CpuWeights,
    bias: Tensor | None = None,
    is_gated: bool = False,
    max_skinny_tokens: int = 0,
) -> Tensor:
    if isinstance(weight, CpuWeights) or not fits_small_batch_gemm(x):
        return _linear_torch(x, weight, bias, is_gated)
    if 1 < len(x) <= max_skinny_tokens:
        return skinny_gemm(x, weight, is_gated, bias)
    return (matvec if len(x) == 1 else small_batch_gemm)(x, weight, is_gated, bias=bias)


linear = Op(_linear_triton, _linear_torch)
