"""One output tile of a GEMM with weights in any format: the loop of scaled_mm and fused_moe."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from outrider.kernels.dispatch import has_large_shared_memory, shared_memory_bytes
from outrider.kernels.gemm.four_bit_tiles import four_bit_products
from outrider.kernels.gemm.four_bit_weights import UNIT
from outrider.kernels.gemm.fp8_split import Activations, combine_terms
from outrider.kernels.gemm.matrix import Matrix, for_kernels

_SPARE_SHARED_BYTES = 11 * 1024  # for what a kernel needs besides its pipeline


class GemmTiling(NamedTuple):
    rows: int  # of x; a token split into two FP8 terms takes two
    columns: int  # rows of the weights; a gated output takes two
    row_bytes: int  # of x, loaded at a time
    max_stages: int
    num_warps: int
    num_splits: int = 1  # for 4-bit weights, as four_bit_tiles.py explains
    max_halvings: int = 0  # of `rows`, for an expert's last tile in grouped_gemm.py


def tile_arguments(
    x: Activations, weight: Matrix, is_gated: bool, tiling: GemmTiling
) -> dict[str, Any]:
    """The arguments that a kernel passes on to `multiply_tile`, and its launch options."""
    values, scales, block, encoding, row_scales = for_kernels(weight)
    block_outputs = max(tiling.columns // (1 + is_gated), 8 if encoding else 16)
    block_inputs = tiling.row_bytes // x.values.itemsize
    if encoding:
        block_inputs = max(block_inputs, UNIT)
    elif block:  # FP8's scales apply to a whole product
        block_inputs = min(block_inputs, block)
    weight_bytes = (
        weight.nbytes / weight.shape[0] / weight.shape[1] if encoding else values.itemsize
    )
    input_bytes = (1 + is_gated) * block_outputs * weight_bytes + tiling.rows * x.values.itemsize
    stage_bytes = int(tiling.num_splits * block_inputs * input_bytes)
    shared_bytes = shared_memory_bytes(values.device) - _SPARE_SHARED_BYTES
    if encoding and not (
        x.values.dtype == torch.bfloat16 and has_large_shared_memory(values.device)
    ):
        # The decoded weights may pass through it too.
        shared_bytes -= tiling.num_splits * tiling.columns * block_inputs * x.values.itemsize
    num_stages = max(min(tiling.max_stages, shared_bytes // stage_bytes), 1)
    return {
        "x_ptr": x.values,
        "x_scales_ptr": x.scales,
        "weight_ptr": values,
        "scales_ptr": scales,
        "row_scales_ptr": row_scales if block else scales,
        "NUM_INPUTS": weight.shape[1],
        "SCALE_BLOCK": block,
        "ENCODING": encoding,
        "IS_GATED": is_gated,
        "NUM_TERMS": x.num_terms,
        "BLOCK_TOKENS": tiling.rows // x.num_terms,
        "BLOCK_OUTPUTS": block_outputs,
        "BLOCK_INPUTS": block_inputs,
        # Blocks' scales join the pipeline only where a thread has few of them to copy.
        "SCALE_STAGES": num_stages if encoding or (block and tiling.columns <= 64) else None,
        "NUM_SPLITS": tiling.num_splits,
        "num_stages": num_stages,
        "num_warps": tiling.num_warps,
    }


@triton.jit
def _add_products(
    total: tl.tensor,  # [rows of x, outputs]
    x: tl.tensor,  # [rows of x, inputs]
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rows: tl.tensor,  # [1, outputs]
    start: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
) -> tl.tensor:
    inputs = tl.arange(0, x.shape[1])[:, None]
    pointers = weight_ptr + rows * NUM_INPUTS + inputs + start
    weights = tl.load(pointers, inputs < NUM_INPUTS - start, other=0.0).to(x.dtype)
    if SCALE_BLOCK is not None:
        scales = tl.load(
            scales_ptr + rows * tl.cdiv(NUM_INPUTS, SCALE_BLOCK) + start // SCALE_BLOCK
        )
        total += tl.dot(x, weights, input_precision="ieee") * scales
    elif x.dtype == tl.float8e4nv:
        total += tl.dot(x, weights)  # Hopper's FP8 accumulator keeps only 14 bits
    else:
        total = tl.dot(x, weights, total, input_precision="ieee")
    return total


@triton.jit
def _products(
    x_ptr: tl.tensor,
    x_rows: tl.tensor,  # [rows of x] int64, and negative where there is none
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rows: tl.tensor,  # [1, outputs]
    NUM_OUTPUTS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    IS_GATED: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    SCALE_STAGES: tl.constexpr,
) -> tl.tuple:
    inputs = tl.arange(0, BLOCK_INPUTS)[None, :]
    x_ptrs = x_ptr + x_rows[:, None] * NUM_INPUTS + inputs
    total = tl.zeros([x_rows.shape[0], rows.shape[1]], tl.float32)
    ups = total
    for start in tl.range(0, NUM_INPUTS, BLOCK_INPUTS, num_stages=SCALE_STAGES):
        x = tl.load(x_ptrs + start, (x_rows >= 0)[:, None] & (inputs < NUM_INPUTS - start), 0.0)
        total = _add_products(
            total, x, weight_ptr, scales_ptr, rows, start, NUM_INPUTS, SCALE_BLOCK
        )
        if IS_GATED:
            ups = _add_products(
                ups, x, weight_ptr, scales_ptr, rows + NUM_OUTPUTS, start, NUM_INPUTS, SCALE_BLOCK
            )
    return total, ups


@triton.jit
def multiply_tile(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    tokens: tl.tensor,  # [tokens] int64, and negative where there is none
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    outputs: tl.tensor,  # [outputs] int64: rows of the weights, all of which exist
    NUM_OUTPUTS: tl.constexpr,  # if gated, each row's up projection is this many rows later
    NUM_INPUTS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    ENCODING: tl.constexpr,
    IS_GATED: tl.constexpr,
    NUM_TERMS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    SCALE_STAGES: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
) -> tl.tuple:
    """Returns the tile, and the up projection's if gated: [tokens, outputs] each."""
    rows = outputs[None, :]
    if ENCODING is None:
        x_rows = tokens if NUM_TERMS == 1 else tl.interleave(2 * tokens, 2 * tokens + 1)
        total, ups = _products(
            x_ptr, x_rows, weight_ptr, scales_ptr, rows,
            NUM_OUTPUTS, NUM_INPUTS, SCALE_BLOCK, IS_GATED, BLOCK_INPUTS, SCALE_STAGES,
        )  # fmt: skip
    else:
        total, ups = four_bit_products(
            x_ptr, tokens, weight_ptr, scales_ptr, outputs, NUM_OUTPUTS, NUM_INPUTS, SCALE_BLOCK,
            ENCODING, IS_GATED, BLOCK_INPUTS, NUM_SPLITS, SCALE_STAGES,
        )  # fmt: skip
    if x_scales_ptr is not None:
        x_scales = tl.load(x_scales_ptr + tokens, tokens >= 0, 0.0)
        total, ups = combine_terms(total, x_scales), combine_terms(ups, x_scales)
    if row_scales_ptr is not None:
        total *= tl.load(row_scales_ptr + rows)
        if IS_GATED:
            ups *= tl.load(row_scales_ptr + rows + NUM_OUTPUTS)
    return total, ups
