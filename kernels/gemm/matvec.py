"""GEMV: one token times a matrix, or times each of that token's experts.

Tensor cores would pad the token to 16 rows and take the weights through shared memory. Here the
weights go straight to registers, the first of them before the kernel that makes x has ended (PDL).
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.activation import silu_and_mul
from outrider.kernels.gemm.matrix import Matrix, for_kernels
from outrider.kernels.pdl import pdl_options, pdl_trigger, pdl_wait


class ChosenExperts(NamedTuple):
    experts: Tensor  # [top_k] int32
    local: range  # this rank's experts, whose rows the matrix stacks
    has_row_each: bool = False  # x has a row for each choice, as for the down projection


@triton.jit
def block_rows(NUM_OUTPUTS: tl.constexpr, IS_GATED: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """This program's rows of the matrix. If gated, each gate's row and then its up projection's."""
    ROWS_PER_OUTPUT: tl.constexpr = 2 if IS_GATED else 1
    places = tl.program_id(0) * COUNT + tl.arange(0, COUNT)
    outputs = tl.minimum(places // ROWS_PER_OUTPUT, NUM_OUTPUTS - 1).to(tl.int64)
    return outputs + places % ROWS_PER_OUTPUT * NUM_OUTPUTS


@triton.jit
def store_block(
    out_ptr: tl.tensor,
    products: tl.tensor,  # of `block_rows`
    DTYPE: tl.constexpr,  # of the activations
    NUM_OUTPUTS: tl.constexpr,
    IS_GATED: tl.constexpr,
) -> None:
    if IS_GATED:
        gates, ups = products.to(DTYPE).reshape(products.numel // 2, 2).split()
        products = silu_and_mul(gates, ups)
    outputs = tl.program_id(0) * products.numel + tl.arange(0, products.numel)
    tl.store(out_ptr + outputs, products, outputs < NUM_OUTPUTS)


@triton.jit
def _load_weights(
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rows: tl.tensor,  # [rows, 1]
    start: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    VECTOR_SIZE: tl.constexpr,
) -> tl.tuple:
    """Returns a tile of weights, and the scale of each vector in it if blocks have scales."""
    inputs = start + tl.arange(0, BLOCK_INPUTS)[None, :]
    pointers = weight_ptr + rows * NUM_INPUTS + inputs
    weights = tl.load(pointers, inputs < NUM_INPUTS, 0.0, eviction_policy="evict_first")
    scales = 1.0
    if SCALE_BLOCK is not None:
        # Flat, so that each thread gets the scales of its own vectors.
        firsts = start + tl.arange(0, BLOCK_INPUTS // VECTOR_SIZE)[None, :] * VECTOR_SIZE
        blocks = tl.minimum(firsts, NUM_INPUTS - 1) // SCALE_BLOCK
        blocks += rows * tl.cdiv(NUM_INPUTS, SCALE_BLOCK)
        scales = tl.load(scales_ptr + blocks.reshape(blocks.numel)).reshape(blocks.shape)
    return weights, scales


@triton.jit(do_not_specialize=["first_expert"])
def _matvec_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    first_expert: int,
    NUM_EXPERTS: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    IS_GATED: tl.constexpr,
    HAS_ROW_EACH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    VECTOR_SIZE: tl.constexpr,  # weights that a thread loads at once
    USE_PDL: tl.constexpr,
) -> None:
    rows, choice = block_rows(NUM_OUTPUTS, IS_GATED, BLOCK_ROWS), tl.program_id(1)
    if HAS_ROW_EACH:
        x_ptr += choice * NUM_INPUTS
    if experts_ptr is not None:
        # The router writes the expert ids just before gate-up, which must wait for them. The down
        # projection need not: it starts only after gate-up's wait.
        if not HAS_ROW_EACH:
            pdl_wait(USE_PDL)
        expert = tl.load(experts_ptr + choice, volatile=True) - first_expert
        if (expert < 0) | (expert >= NUM_EXPERTS):
            pdl_wait(USE_PDL)  # the next kernel waits for this one alone
            return
        rows += expert.to(tl.int64) * (2 if IS_GATED else 1) * NUM_OUTPUTS

    NUM_VECTORS: tl.constexpr = BLOCK_INPUTS // VECTOR_SIZE
    inputs = tl.broadcast_to(tl.arange(0, BLOCK_INPUTS)[None, :], BLOCK_ROWS, BLOCK_INPUTS)
    next_tile = _load_weights(
        weight_ptr, scales_ptr, rows[:, None], 0, NUM_INPUTS, SCALE_BLOCK, BLOCK_INPUTS, VECTOR_SIZE
    )
    row_scales = 1.0
    if scales_ptr is not None and SCALE_BLOCK is None:
        row_scales = tl.load(scales_ptr + rows)
    if bias_ptr is not None:
        biases = tl.load(bias_ptr + rows)
    pdl_wait(USE_PDL)
    pdl_trigger(USE_PDL)

    totals = tl.zeros([BLOCK_ROWS, NUM_VECTORS], tl.float32)
    # Unrolled: a loop would carry FP8 weights as a register each.
    for start in tl.static_range(0, NUM_INPUTS, BLOCK_INPUTS):
        weights, scales = next_tile
        if start + BLOCK_INPUTS < NUM_INPUTS:
            next_tile = _load_weights(
                weight_ptr, scales_ptr, rows[:, None], start + BLOCK_INPUTS,
                NUM_INPUTS, SCALE_BLOCK, BLOCK_INPUTS, VECTOR_SIZE,
            )  # fmt: skip
        x = tl.load(x_ptr + start + inputs, inputs < NUM_INPUTS - start, 0.0)
        products = weights.to(tl.float32) * x.to(tl.float32)
        totals += tl.sum(products.reshape(BLOCK_ROWS, NUM_VECTORS, VECTOR_SIZE), 2) * scales

    out = tl.sum(totals, 1) * row_scales
    if bias_ptr is not None:
        out += biases
    store_block(out_ptr + choice * NUM_OUTPUTS, out, x_ptr.dtype.element_ty, NUM_OUTPUTS, IS_GATED)


def _tiling(num_rows: int, row_bytes: int) -> tuple[int, int, int]:
    """Returns a tile's rows, bytes per row and warps. Tuned on whole layers, on an H100."""
    if row_bytes > 4096:
        return 2, 4096, 4
    if row_bytes < 2048 and num_rows > 8192:  # so small that all the programs start at once
        return 8, 512, 2
    return 4, max(triton.next_power_of_2(row_bytes), 512), 4


def matvec(
    x: Tensor,  # [num_tokens, num_inputs]; for the experts' down projection, a row for each choice
    weight: Matrix,  # [num_outputs, num_inputs], not 4-bit; if gated, the gate's rows, then up's
    is_gated: bool = False,
    dtype: torch.dtype | None = None,  # of the result, if not x's
    chosen: ChosenExperts | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Returns a row for each token, or for each choice with only local experts' rows written."""
    values, scales, block, *_ = for_kernels(weight)
    experts, local, has_row_each = chosen or (None, range(1), len(x) > 1)
    num_rows, num_inputs = len(values) // len(local), values.shape[1]
    num_choices = len(x) if experts is None else len(experts)
    out = x.new_empty(num_choices, num_rows // (1 + is_gated), dtype=dtype)
    row_bytes = num_inputs * values.itemsize
    tile_rows, block_bytes, num_warps = _tiling(num_choices * num_rows, row_bytes)
    _matvec_kernel[(triton.cdiv(num_rows, tile_rows), num_choices)](
        x,
        values,
        scales,
        bias,
        out,
        experts,
        local.start,
        len(local),
        out.shape[1],
        num_inputs,
        block,
        is_gated,
        has_row_each,
        tile_rows,
        block_bytes // values.itemsize,
        16 // values.itemsize,
        num_warps=num_warps,
        **pdl_options(x),
    )
    return out
