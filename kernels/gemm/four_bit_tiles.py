"""One output tile of a GEMM with 4-bit weights and 16- or 32-bit activations (W4A16).

The weights are the left operand, which Hopper's tensor cores take from the registers where they
were decoded. That needs 64 rows, and a small matrix has too few such tiles to fill the GPU. So
split-K runs inside a tile: each range of inputs gets rows and columns of its own, and the
product's diagonal blocks are added up.
"""

import triton
import triton.language as tl

from outrider.kernels.gemm.four_bit_decode import load_four_bit_tile


@triton.jit
def _weight_rows(
    outputs: tl.tensor, NUM_OUTPUTS: tl.constexpr, IS_GATED: tl.constexpr
) -> tl.tensor:
    """Each up projection's row is 8 after its gate's, where the same thread holds the result."""
    if IS_GATED:
        halves = tl.arange(0, 2)[None, :, None] * NUM_OUTPUTS
        outputs = (outputs.reshape(outputs.numel // 8, 1, 8) + halves).reshape(2 * outputs.numel)
    return outputs


@triton.jit
def _repeat(x: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return x[None, :].broadcast_to(COUNT, x.numel).reshape(COUNT * x.numel)


@triton.jit
def four_bit_products(
    x_ptr: tl.tensor,
    tokens: tl.tensor,  # [tokens] int64, and negative where there is none
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    outputs: tl.tensor,  # [outputs] int64
    NUM_OUTPUTS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    ENCODING: tl.constexpr,
    IS_GATED: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> tl.tuple:
    """The gate's and the up projection's products, or the one product twice: [tokens, outputs]."""
    NUM_TOKENS: tl.constexpr = tokens.numel
    NUM_ROWS: tl.constexpr = outputs.numel * (2 if IS_GATED else 1)
    IS_WHOLE: tl.constexpr = NUM_INPUTS % (NUM_SPLITS * BLOCK_INPUTS) == 0
    rows = _repeat(_weight_rows(outputs, NUM_OUTPUTS, IS_GATED), NUM_SPLITS)[:, None]
    tokens = _repeat(tokens, NUM_SPLITS)[:, None]
    row_splits = tl.arange(0, NUM_SPLITS * NUM_ROWS)[:, None] // NUM_ROWS
    token_splits = tl.arange(0, NUM_SPLITS * NUM_TOKENS) // NUM_TOKENS
    inputs = token_splits[:, None] * BLOCK_INPUTS + tl.arange(0, BLOCK_INPUTS)[None, :]
    x_ptrs = x_ptr + tokens * NUM_INPUTS + inputs

    total = tl.zeros([NUM_SPLITS * NUM_ROWS, NUM_SPLITS * NUM_TOKENS], tl.float32)
    for step in tl.range(tl.cdiv(NUM_INPUTS, NUM_SPLITS * BLOCK_INPUTS), num_stages=NUM_STAGES):
        start = step * NUM_SPLITS * BLOCK_INPUTS
        x = tl.load(x_ptrs + start, (tokens >= 0) & ((inputs < NUM_INPUTS - start) | IS_WHOLE), 0.0)
        weights = load_four_bit_tile(
            values_ptr, scales_ptr, rows, step * NUM_SPLITS + row_splits, IS_WHOLE,
            NUM_INPUTS, GROUP, ENCODING, BLOCK_INPUTS, x.dtype,
        )  # fmt: skip
        total = tl.dot(weights, x.T, total, input_precision="ieee")

    if NUM_SPLITS > 1:
        total = tl.where(row_splits == token_splits[None, :], total, 0.0)
        total = total.reshape(NUM_SPLITS, NUM_ROWS, NUM_SPLITS, NUM_TOKENS).sum(2).sum(0)
    if IS_GATED:
        halves = total.reshape(NUM_ROWS // 16, 2, 8, NUM_TOKENS).permute(3, 0, 2, 1)
        gates, ups = halves.reshape(NUM_TOKENS, NUM_ROWS // 2, 2).split()
    else:
        gates, ups = total.T, total.T
    return gates, ups
