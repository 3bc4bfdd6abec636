"""Skinny GEMM: a few tokens, such as one request's tree, times a 16-bit matrix.

As in matvec.py, the weights go straight to registers, the first of them before the kernel that
makes x has ended (PDL). Here they arrive in the layout that the tensor cores take, and each warp
multiplies a part of the inputs. Triton would pass them through shared memory, so this is Gluon,
its dialect with explicit layouts. The interpreter cannot run it.
"""

from typing import NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from outrider.kernels.activation import silu_and_mul
from outrider.kernels.pdl import pdl_options, pdl_trigger, pdl_wait


class SkinnyTiling(NamedTuple):
    rows: int  # of the weights; a gated output takes two
    warp_inputs: int
    num_warps: int
    num_ahead: int  # tiles that are being read


@gluon.jit
def _along(AXIS: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Indices along one axis of three."""
    LOW: gl.constexpr = 1 if AXIS == 0 else 0
    HIGH: gl.constexpr = 1 if AXIS == 2 else 2
    indices = gl.arange(0, SIZE, gl.SliceLayout(LOW, gl.SliceLayout(HIGH, LAYOUT)))
    return indices.expand_dims(LOW).expand_dims(HIGH)


@gluon.jit
def _weight_rows(places: gl.tensor, NUM_OUTPUTS: gl.constexpr, IS_GATED: gl.constexpr) -> gl.tensor:
    """matvec.py's `block_rows`, in the layout of `places`."""
    ROWS_PER_OUTPUT: gl.constexpr = 2 if IS_GATED else 1
    places += gl.program_id(0) * places.shape[1]
    outputs = gl.minimum(places // ROWS_PER_OUTPUT, NUM_OUTPUTS - 1).to(gl.int64)
    return outputs + places % ROWS_PER_OUTPUT * NUM_OUTPUTS


@gluon.jit
def _load_from(matrix: gl.tuple, start: gl.constexpr, EVICTION: gl.constexpr) -> gl.tensor:
    row_ptrs, columns, end = matrix
    return gl.load(row_ptrs + columns + start, columns + start < end, 0.0, eviction_policy=EVICTION)


@gluon.jit
def _store_outputs(
    out: gl.tensor,  # [tokens, rows] float32
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    num_tokens: int,
    NUM_OUTPUTS: gl.constexpr,
    IS_GATED: gl.constexpr,
) -> None:
    if bias_ptr is not None:
        places = gl.arange(0, out.shape[1], gl.SliceLayout(0, out.type.layout))[None, :]
        out += gl.load(bias_ptr + _weight_rows(places, NUM_OUTPUTS, IS_GATED))
    out = out.to(out_ptr.dtype.element_ty)
    if IS_GATED:
        gates, ups = out.reshape(out.shape[0], out.shape[1] // 2, 2).split()
        out = silu_and_mul(gates, ups)
    tokens = gl.arange(0, out.shape[0], gl.SliceLayout(1, out.type.layout))[:, None]
    outputs = gl.arange(0, out.shape[1], gl.SliceLayout(0, out.type.layout))[None, :]
    outputs += gl.program_id(0) * out.shape[1]
    inside = (tokens < num_tokens) & (outputs < NUM_OUTPUTS)
    gl.store(out_ptr + tokens * NUM_OUTPUTS + outputs, out, inside)


@gluon.jit(do_not_specialize=["num_tokens"])
def _skinny_gemm_kernel(
    x_ptr: gl.tensor,
    weight_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    num_tokens: int,
    NUM_OUTPUTS: gl.constexpr,
    NUM_INPUTS: gl.constexpr,
    IS_GATED: gl.constexpr,
    BLOCK_TOKENS: gl.constexpr,
    BLOCK_ROWS: gl.constexpr,
    WARP_INPUTS: gl.constexpr,
    NUM_WARPS: gl.constexpr,
    NUM_AHEAD: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    # [warps, rows, inputs] times [warps, inputs, tokens]. A thread loads 8 inputs at a time.
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [NUM_WARPS, 1, 1], [1, 16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, MMA, 8)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, MMA, 8)
    STEP: gl.constexpr = NUM_WARPS * WARP_INPUTS
    AHEAD: gl.constexpr = min(NUM_AHEAD * STEP, NUM_INPUTS)
    rows = _weight_rows(_along(1, BLOCK_ROWS, LEFT), NUM_OUTPUTS, IS_GATED)
    columns = _along(0, NUM_WARPS, LEFT) * WARP_INPUTS + _along(2, WARP_INPUTS, LEFT)
    inputs = _along(0, NUM_WARPS, RIGHT) * WARP_INPUTS + _along(1, WARP_INPUTS, RIGHT)
    tokens = _along(2, BLOCK_TOKENS, RIGHT)
    weights = (weight_ptr + rows * NUM_INPUTS, columns, NUM_INPUTS)
    x = (x_ptr + tokens * NUM_INPUTS, inputs, (tokens < num_tokens) * NUM_INPUTS)

    lefts: gl.tuple = ()
    rights: gl.tuple = ()
    for start in gl.static_range(0, AHEAD, STEP):
        lefts += (_load_from(weights, start, "evict_first"),)
    pdl_wait(USE_PDL)
    pdl_trigger(USE_PDL)
    for start in gl.static_range(0, AHEAD, STEP):
        rights += (_load_from(x, start, ""),)
    totals = gl.zeros([NUM_WARPS, BLOCK_ROWS, BLOCK_TOKENS], gl.float32, MMA)
    for start in gl.static_range(AHEAD, AHEAD + NUM_INPUTS, STEP):
        totals = mma_v2(lefts[0], rights[0], totals)
        lefts, rights = lefts[1:], rights[1:]
        if start < NUM_INPUTS:
            lefts += (_load_from(weights, start, "evict_first"),)
            rights += (_load_from(x, start, ""),)

    # Each thread gets every warp's part of its outputs.
    BY_THREAD: gl.constexpr = gl.BlockedLayout(
        [NUM_WARPS, 2, 1], [1, 8, 4], [1, 1, NUM_WARPS], [0, 1, 2]
    )
    out = gl.sum(gl.convert_layout(totals, BY_THREAD), 0).permute(1, 0)
    _store_outputs(out, bias_ptr, out_ptr, num_tokens, NUM_OUTPUTS, IS_GATED)


def _tiling(block_tokens: int, num_rows: int, num_inputs: int) -> SkinnyTiling:
    """Tuned on whole layers, on an H100, for a 135M, a 1.7B and an 8B model."""
    if num_inputs < 2048:  # nearly all of a program's weights are read ahead
        is_short = num_inputs <= 1024
        if block_tokens == 32:
            return SkinnyTiling(16, 32, 8 if is_short else 16, 3)
        if block_tokens == 16 and is_short:
            return SkinnyTiling(32, 32, 4, 5)
        return SkinnyTiling(16, 64, 8, 3)
    if block_tokens == 8:
        return SkinnyTiling(16, 128, 4, 3) if 4096 < num_rows < 8192 else SkinnyTiling(16, 64, 8, 4)
    num_warps = 4 if num_rows > 4096 else 8
    return SkinnyTiling(block_tokens, 2048 // block_tokens, num_warps, 2)


def skinny_gemm(x: Tensor, weight: Tensor, is_gated: bool, bias: Tensor | None = None) -> Tensor:
    (num_tokens, num_inputs), block_tokens = x.shape, max(triton.next_power_of_2(len(x)), 8)
    out = x.new_empty(num_tokens, len(weight) // (1 + is_gated))
    tiling = _tiling(block_tokens, len(weight), num_inputs)
    _skinny_gemm_kernel[(triton.cdiv(len(weight), tiling.rows),)](
        x,
        weight,
        bias,
        out,
        num_tokens,
        out.shape[1],
        num_inputs,
        is_gated,
        block_tokens,
        *tiling,
        num_warps=tiling.num_warps,
        **pdl_options(x),
    )
    return out
