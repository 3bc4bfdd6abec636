"""One tile of a product with weights that may be FP8: the inner loop of `project` and `experts`.

FP8 values are widened in registers, so memory delivers one byte a weight and activations keep all
their bits.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from .activation import gate
from .fp8 import Fp8Matrix, Matrix

_SHARED_BYTES = 96 * 1024  # every GPU since Ampere has it, and an H100 fits two such programs


def tile_arguments(
    weight: Matrix, dtype: torch.dtype, is_gated: bool, block_tokens: int, block_outputs: int
) -> dict[str, Any]:
    """What a kernel hands on to `multiply_tile`, and its launch options."""
    values, scales, block = (
        (weight.values, weight.scales, weight.block)
        if isinstance(weight, Fp8Matrix)
        else (weight, None, None)
    )
    # With few tokens the loads are all the cost, and long runs of each row serve them best.
    block_inputs = 256 // values.itemsize if block_tokens <= 32 else 128 // dtype.itemsize
    block_inputs = min(block_inputs, block or block_inputs, 512 // dtype.itemsize)
    column_bytes = (1 + is_gated) * block_outputs * values.itemsize + block_tokens * dtype.itemsize
    return {
        "weight_ptr": values,
        "scales_ptr": scales,
        "NUM_INPUTS": values.shape[-1],
        "SCALE_BLOCK": block,
        "IS_GATED": is_gated,
        "BLOCK_TOKENS": block_tokens,
        "BLOCK_OUTPUTS": block_outputs,
        "BLOCK_INPUTS": block_inputs,
        "num_stages": min(max(_SHARED_BYTES // (column_bytes * block_inputs), 2), 6),
        "num_warps": 8 if block_outputs > 64 else min(block_outputs // 8, 4),
    }


@triton.jit
def _add_products(
    total: tl.tensor,  # [tokens, outputs]
    x: tl.tensor,  # [tokens, inputs]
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
    if SCALE_BLOCK is None:
        total = tl.dot(x, weights, total, input_precision="ieee")
    else:
        scales = tl.load(
            scales_ptr + rows * tl.cdiv(NUM_INPUTS, SCALE_BLOCK) + start // SCALE_BLOCK
        )
        total += tl.dot(x, weights, input_precision="ieee") * scales
    return total


@triton.jit
def multiply_tile(
    x_ptr: tl.tensor,
    tokens: tl.tensor,  # [tokens] int64: rows of x, all of which exist
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    outputs: tl.tensor,  # [outputs] int64: rows of the weights, all of which exist
    NUM_OUTPUTS: tl.constexpr,  # if gated, each row's up projection is so many rows on
    NUM_INPUTS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    IS_GATED: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> tl.tensor:
    """[tokens, outputs]. The warps share out the outputs, so no weight is widened twice."""
    rows, inputs = outputs[None, :], tl.arange(0, BLOCK_INPUTS)[None, :]
    x_ptrs = x_ptr + tokens[:, None] * NUM_INPUTS + inputs
    total = tl.zeros([tokens.shape[0], outputs.shape[0]], tl.float32)
    ups = total
    for start in range(0, NUM_INPUTS, BLOCK_INPUTS):
        x = tl.load(x_ptrs + start, inputs < NUM_INPUTS - start, other=0.0)
        total = _add_products(
            total, x, weight_ptr, scales_ptr, rows, start, NUM_INPUTS, SCALE_BLOCK
        )
        if IS_GATED:
            ups = _add_products(
                ups, x, weight_ptr, scales_ptr, rows + NUM_OUTPUTS, start, NUM_INPUTS, SCALE_BLOCK
            )
    if scales_ptr is not None and SCALE_BLOCK is None:
        total *= tl.load(scales_ptr + rows)
        if IS_GATED:
            ups *= tl.load(scales_ptr + rows + NUM_OUTPUTS)
    if IS_GATED:
        # Rounded first, as in `linear` and in transformers.
        total = gate(total.to(x_ptr.dtype.element_ty), ups.to(x_ptr.dtype.element_ty))
    return total
