"""GEMM with quantized weights, or with a float32 result as an MoE router needs.

It takes 16- or 32-bit activations. With FP8 weights, a large batch of 16-bit ones is rounded to FP8
(W8A8, see fp8_split.py), and then goes to torch's kernels if they can take it (w8a8.py). 4-bit
weights are unpacked in registers, or for a large batch into a copy that cuBLAS multiplies.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.activation import silu_and_mul, silu_mul
from outrider.kernels.dispatch import Op, has_large_shared_memory
from outrider.kernels.gemm.four_bit_decode import unpack
from outrider.kernels.gemm.four_bit_weights import FourBitMatrix
from outrider.kernels.gemm.fp8_split import Activations, prepare_activations
from outrider.kernels.gemm.fp8_weights import Fp8Matrix
from outrider.kernels.gemm.int4_matvec import fits_int4_matvec, int4_matvec
from outrider.kernels.gemm.linear import linear
from outrider.kernels.gemm.matrix import Matrix, dequantize, for_kernels
from outrider.kernels.gemm.matvec import matvec
from outrider.kernels.gemm.tiles import GemmTiling, multiply_tile, tile_arguments
from outrider.kernels.gemm.w8a8 import fits_w8a8_gemm, w8a8_gemm
from outrider.kernels.pdl import pdl_options, pdl_trigger, pdl_wait

_PROGRAMS_TO_FILL_GPU = 96
_MAX_TWO_TERM_TOKENS = 64
_MAX_ROUTER_OUTPUTS = 513  # with a shared expert's gate
_MAX_REREAD_BYTES = 8 * 2**20
_MAX_PACKED_TOKENS = 256  # up to here, a copy of the weights costs more than multiplying by it


def _scaled_mm_torch(
    x: Tensor,  # [num_tokens, num_inputs]
    weight: Matrix,  # [num_outputs, num_inputs]; if gated, the gate's rows and then up's
    is_gated: bool = False,
    dtype: torch.dtype | None = None,  # of the result, if not x's
) -> Tensor:
    out = F.linear(x.float(), dequantize(weight, torch.float32))
    return (silu_mul.twin(out) if is_gated else out).to(dtype or x.dtype)


@triton.jit(do_not_specialize=["num_tokens"])
def _scaled_mm_kernel(
    out_ptr: tl.tensor,
    num_tokens: int,
    NUM_OUTPUTS: tl.constexpr,
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    ENCODING: tl.constexpr,
    IS_GATED: tl.constexpr,
    NUM_TERMS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    SCALE_STAGES: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    pdl_trigger(USE_PDL)
    # Tokens vary fastest, so that the programs that share weights find them in the L2 cache.
    tokens = (tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)).to(tl.int64)
    outputs = (tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)).to(tl.int64)
    out, ups = multiply_tile(
        x_ptr, x_scales_ptr, tl.where(tokens < num_tokens, tokens, -1),
        weight_ptr, scales_ptr, row_scales_ptr, tl.minimum(outputs, NUM_OUTPUTS - 1),
        NUM_OUTPUTS, NUM_INPUTS, SCALE_BLOCK, ENCODING, IS_GATED, NUM_TERMS, BLOCK_INPUTS,
        SCALE_STAGES, NUM_SPLITS,
    )  # fmt: skip
    if IS_GATED:  # rounded first, as in `linear` and in transformers
        out = silu_and_mul(out.to(out_ptr.dtype.element_ty), ups.to(out_ptr.dtype.element_ty))
    inside = (tokens < num_tokens)[:, None] & (outputs < NUM_OUTPUTS)[None, :]
    tl.store(out_ptr + tokens[:, None] * NUM_OUTPUTS + outputs[None, :], out, inside)


def _tiling(x: Activations, weight: Matrix) -> GemmTiling:
    """Picks the largest tiles that still nearly fill an H100."""
    # Rounded to a few buckets, so that the CUDA graphs at start-up compile them all.
    num_rows = min(max(triton.next_power_of_2(len(x.values)), 16), 1024)
    has_blocks = for_kernels(weight).block is not None
    if x.scales is not None:  # batch invariance needs the same `row_bytes` at every batch size
        rows = 64 if num_rows <= 64 or has_blocks else 128
        choices, row_bytes = [64, 32] if num_rows <= 64 else [128, 64, 32], 256
    elif num_rows <= 64:
        rows, choices, row_bytes = num_rows, [32, 16], 256
    elif weight.shape[0] <= _MAX_ROUTER_OUTPUTS and num_rows < 1024:
        rows, choices, row_bytes = 16, [32, 16], 256
    else:
        rows, choices, row_bytes = 128, [256, 128, 64] if x.values.itemsize == 2 else [64], 128
    counts = {n: triton.cdiv(num_rows, rows) * triton.cdiv(weight.shape[0], n) for n in choices}
    columns = next((n for n in choices if counts[n] >= _PROGRAMS_TO_FILL_GPU), choices[-1])
    if rows == 128:
        return GemmTiling(rows, columns, row_bytes, 8, 8)
    # Where programs are many, several on an SM beat one with a deep pipeline.
    num_stages = 3 + has_blocks if counts[columns] > 2 * _PROGRAMS_TO_FILL_GPU else 8
    return GemmTiling(rows, columns, row_bytes, num_stages, min(columns // 8, 4))


def _four_bit_tiling(x: Tensor, weight: FourBitMatrix, batch_invariant: bool) -> GemmTiling:
    """Tuned on an H100, for an 8B model. A tile needs 16 rows of x, counting each split's."""
    num_outputs, rows = weight.shape[0], min(max(triton.next_power_of_2(len(x)), 4), 64)
    if rows == 64:
        return GemmTiling(rows, 128 if num_outputs > 8192 else 64, 256, 4, 4)
    if batch_invariant or num_outputs > 8192:
        return GemmTiling(
            max(rows, 16), 128 if rows == 32 and num_outputs > 8192 else 64, 512, 3, 4
        )
    is_one_wave = num_outputs <= 4096  # of 32 rows, so each program has an SM's shared memory
    if rows >= 16:
        return GemmTiling(rows, 32, 512, 5 if is_one_wave else 3, 4, 2)
    if (
        rows == 8
        and is_one_wave
        and x.dtype == torch.bfloat16
        and has_large_shared_memory(x.device)
    ):
        return GemmTiling(rows, 32, 512, 5, 8, 4)
    return GemmTiling(rows, 16, 512, 3, 4, 4)


def tiled_gemm(
    x: Activations,
    weight: Matrix,
    is_gated: bool,
    dtype: torch.dtype,
    batch_invariant: bool = False,
) -> Tensor:
    num_tokens, num_outputs = len(x.values) // x.num_terms, weight.shape[0] // (1 + is_gated)
    out = x.values.new_empty(num_tokens, num_outputs, dtype=dtype)
    if isinstance(weight, FourBitMatrix):
        tiling = _four_bit_tiling(x.values, weight, batch_invariant)
    else:
        tiling = _tiling(x, weight)
    arguments = tile_arguments(x, weight, is_gated, tiling)
    block_tokens, block_outputs = arguments["BLOCK_TOKENS"], arguments["BLOCK_OUTPUTS"]
    grid = (triton.cdiv(num_tokens, block_tokens), triton.cdiv(num_outputs, block_outputs))
    _scaled_mm_kernel[grid](out, num_tokens, num_outputs, **arguments, **pdl_options(out))
    return out


def _scaled_mm_triton(
    x: Tensor, weight: Matrix, is_gated: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    if isinstance(weight, FourBitMatrix):
        if fits_int4_matvec(x, weight):
            return int4_matvec(x, weight, is_gated, dtype or x.dtype)
        if len(x) <= _MAX_PACKED_TOKENS or dtype:
            return tiled_gemm(Activations(x), weight, is_gated, dtype or x.dtype)
        unpack.kernel(unpacked := x.new_empty(weight.shape), weight)
        return linear.kernel(x, unpacked, None, is_gated)
    # A router has too few rows for tiles to fill the GPU, so each token reads it from the cache.
    is_router = dtype == torch.float32 and len(x) * weight.nbytes <= _MAX_REREAD_BYTES
    if len(x) == 1 or (is_router and len(x) <= _MAX_TWO_TERM_TOKENS):
        return matvec(x, weight, is_gated, dtype)
    is_large = len(x) > _MAX_TWO_TERM_TOKENS
    if is_large and dtype is None and isinstance(weight, Fp8Matrix) and fits_w8a8_gemm(x, weight):
        out = w8a8_gemm(x, weight)
        return silu_mul(out) if is_gated else out
    activations = prepare_activations(x, weight, num_terms=1 if is_large else 2)
    return tiled_gemm(activations, weight, is_gated, dtype or x.dtype)


scaled_mm = Op(_scaled_mm_triton, _scaled_mm_torch)
