"""Matrix products that `linear` does not do: with FP8 weights, or with a float32 result."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .activation import silu_mul
from .dispatch import Op
from .fp8 import Matrix, dequantize
from .overlap import await_inputs, let_next_start, overlapped
from .tiles import multiply_tile, tile_arguments

_PROGRAMS_TO_FILL_GPU = 128


def _project_torch(
    x: Tensor,  # [num_tokens, num_inputs]
    weight: Matrix,  # [num_outputs, num_inputs]; if gated, the gate's rows and then as many more
    is_gated: bool = False,
    dtype: torch.dtype | None = None,  # of the result, if not x's
    is_tall: bool = False,  # whether even a few tokens get the tiles of many
) -> Tensor:
    out = F.linear(x.float(), dequantize(weight, torch.float32))
    return (silu_mul.twin(out) if is_gated else out).to(dtype or x.dtype)


@triton.jit(do_not_specialize=["num_tokens"])
def _project_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tokens: int,
    NUM_OUTPUTS: tl.constexpr,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    IS_GATED: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    let_next_start(OVERLAP)
    # Tokens vary fastest, so that the programs that share weights find them in the L2 cache.
    tokens = (tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)).to(tl.int64)
    outputs = (tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)).to(tl.int64)
    # Past either end the last row is read again, which spares the loop a mask.
    out = multiply_tile(
        x_ptr, tl.minimum(tokens, num_tokens - 1),
        weight_ptr, scales_ptr, tl.minimum(outputs, NUM_OUTPUTS - 1),
        NUM_OUTPUTS, NUM_INPUTS, SCALE_BLOCK, IS_GATED, BLOCK_INPUTS,
    )  # fmt: skip
    inside = (tokens < num_tokens)[:, None] & (outputs < NUM_OUTPUTS)[None, :]
    tl.store(out_ptr + tokens[:, None] * NUM_OUTPUTS + outputs[None, :], out, inside)


def _project_triton(
    x: Tensor,
    weight: Matrix,
    is_gated: bool = False,
    dtype: torch.dtype | None = None,
    is_tall: bool = False,
) -> Tensor:
    num_tokens, num_outputs = len(x), weight.shape[0] // (1 + is_gated)
    out = x.new_empty(num_tokens, num_outputs, dtype=dtype)
    if num_tokens <= 64 and is_tall:
        block_tokens, block_outputs = 64, 32
    elif num_tokens <= 64:  # the widest tiles that leave no multiprocessor without one
        block_tokens = max(triton.next_power_of_2(num_tokens), 16)
        widths = (32,) if is_gated else (64, 32)
        block_outputs = next((n for n in widths if num_outputs >= n * _PROGRAMS_TO_FILL_GPU), 16)
    else:
        block_tokens, block_outputs = 64 if is_gated else 128, 128
    _project_kernel[
        (triton.cdiv(num_tokens, block_tokens), triton.cdiv(num_outputs, block_outputs))
    ](
        x,
        out,
        num_tokens,
        num_outputs,
        **tile_arguments(weight, x.dtype, is_gated, block_tokens, block_outputs),
        **overlapped(x),
    )
    return out


project = Op(_project_triton, _project_torch)
