"""Decodes packed 4-bit weights: a tile into registers for a GEMM, or a whole matrix for cuBLAS."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import target_info

from outrider.kernels.dispatch import Op
from outrider.kernels.gemm.four_bit_weights import (
    ZERO_BITS,
    FourBitMatrix,
    row_words,
    scale_byte_format,
)


@triton.constexpr_function
def _decoding_ptx(is_integer: bool, is_bfloat16: bool) -> str:
    """Turns two words in one register into four pairs of floats, as `_decode` describes."""
    lines, exponent = [], 0x43004300 if is_bfloat16 else 0x64006400
    for nibble in range(4):
        words, shift = "high" if nibble >= 2 else "$4", nibble % 2 * 4
        if is_integer:  # t & mask | exponent
            lines += [f"shr.b32 t, {words}, {shift};"]
            lines += [f"lop3.b32 ${nibble}, t, 0xF000F, {exponent}, 0xEA;"]
        else:  # one copy of the code gives the sign, and another the other three bits
            lines += [f"and.b32 t, {words}, {0xF000F << shift};"]
            lines += [f"mul.lo.u32 t, t, {0x1040 >> shift};", f"and.b32 ${nibble}, t, 0x81C081C0;"]
    return " ".join(["{ .reg .b32 t, high; shr.b32 high, $4, 8;", *lines, "}"])


@triton.jit
def _decode(
    words: tl.tensor,  # [rows, words] int16
    IS_INTEGER: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """Places each code's bits in a float, which is far faster than converting it.

    Returns [rows, inputs], and a constant that this leaves over. Each integer is that much too
    large, and each FP4 is that many times its value / 2^126.
    """
    NUM_ROWS: tl.constexpr = words.shape[0]
    NUM_UNITS: tl.constexpr = words.shape[1] // 32
    if target_info.is_cuda() and (DTYPE.is_bf16() or (IS_INTEGER and DTYPE.is_fp16())):
        a, b, c, d = tl.inline_asm_elementwise(
            _decoding_ptx(IS_INTEGER, DTYPE.is_bf16()), "=r,=r,=r,=r,r", [words],
            (tl.int16, tl.int16, tl.int16, tl.int16), is_pure=True, pack=2,
        )  # fmt: skip
        numbers = tl.join(tl.join(a, c), tl.join(b, d)).to(DTYPE, bitcast=True)
        excess = (128.0 if DTYPE.is_bf16() else 1024.0) if IS_INTEGER else 1.0
    else:
        codes = words.to(tl.int32)[:, :, None] >> 4 * tl.arange(0, 4)[None, None, :] & 15
        if IS_INTEGER:
            numbers = (codes << 19 | 0x41800000).to(tl.float32, bitcast=True)
        else:
            bits = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.uint16)
            numbers = bits.to(tl.float16, bitcast=True).to(tl.float32)
        excess = 16.0 if IS_INTEGER else 2.0**112
    numbers = numbers.reshape(NUM_ROWS, NUM_UNITS, 4, 4, 2, 4).permute(0, 1, 3, 5, 2, 4)
    return numbers.reshape(NUM_ROWS, 128 * NUM_UNITS), excess


@triton.jit
def load_four_bit_tile(
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rows: tl.tensor,  # [rows, 1] int64
    tiles: tl.tensor,  # how many tiles of inputs come first, in all rows or in each
    IS_WHOLE: tl.constexpr,  # no tile passes the end of a row
    NUM_INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    ENCODING: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,  # whole units
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The weights, less any row scale: [rows, inputs].

    A row scale is left to the caller, because in 16 bits a product with it could underflow.
    """
    NUM_GROUPS: tl.constexpr = BLOCK_INPUTS // GROUP
    VALUE_WORDS: tl.constexpr = row_words(NUM_INPUTS, GROUP, ENCODING)[0]
    SCALE_WORDS: tl.constexpr = row_words(NUM_INPUTS, GROUP, ENCODING)[1]
    BLOCK_SCALES: tl.constexpr = NUM_GROUPS if ENCODING == "int4" else NUM_GROUPS // 4
    places = tiles * (BLOCK_INPUTS // 4) + tl.arange(0, BLOCK_INPUTS // 4)[None, :]
    words = tl.load(values_ptr + rows * VALUE_WORDS + places, (places < VALUE_WORDS) | IS_WHOLE)
    places = tiles * BLOCK_SCALES + tl.arange(0, BLOCK_SCALES)[None, :]
    scales = tl.load(scales_ptr + rows * SCALE_WORDS + places, (places < SCALE_WORDS) | IS_WHOLE, 0)

    numbers, excess = _decode(words, ENCODING == "int4", DTYPE)
    numbers = numbers.reshape(rows.shape[0], NUM_GROUPS, GROUP)
    if ENCODING == "int4":
        numbers -= ((scales & ZERO_BITS).to(tl.float32) + excess).to(numbers.dtype)[:, :, None]
        scales = (scales & ~ZERO_BITS).to(tl.float32, bitcast=True)
    else:
        # With a `tl.arange` here, Triton 3.6 would send the weights through shared memory.
        scales = tl.join(tl.join(scales, scales >> 16), tl.join(scales >> 8, scales >> 24)) & 255
        scales = (scales << scale_byte_format(ENCODING)[0]) + scale_byte_format(ENCODING)[1]
        scales = (
            scales.to(tl.int16).to(tl.bfloat16, bitcast=True).reshape(rows.shape[0], NUM_GROUPS)
        )
        if numbers.dtype.is_fp32():
            scales = scales.to(tl.float32) * (1 / excess)
    weights = numbers * scales.to(numbers.dtype)[:, :, None]
    return weights.reshape(rows.shape[0], BLOCK_INPUTS).to(DTYPE)


def _unpack_torch(
    out: Tensor,  # [num_outputs, num_inputs]
    weight: FourBitMatrix,
) -> None:
    """Dequantizes a whole matrix into `out`."""
    out.copy_(weight.dequantize())


@triton.jit
def _unpack_kernel(
    out_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    GROUP: tl.constexpr,
    ENCODING: tl.constexpr,
    row_scales_ptr: tl.tensor,
    NUM_OUTPUTS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    rows, start = tl.minimum(rows, NUM_OUTPUTS - 1).to(tl.int64), tl.program_id(1) * BLOCK_INPUTS
    weights = load_four_bit_tile(
        values_ptr, scales_ptr, rows[:, None], tl.program_id(1), NUM_INPUTS % BLOCK_INPUTS == 0,
        NUM_INPUTS, GROUP, ENCODING, BLOCK_INPUTS, out_ptr.dtype.element_ty,
    )  # fmt: skip
    if row_scales_ptr is not None:
        weights = weights * tl.load(row_scales_ptr + rows)[:, None]
    inputs = start + tl.arange(0, BLOCK_INPUTS)[None, :]
    tl.store(out_ptr + rows[:, None] * NUM_INPUTS + inputs, weights, inputs < NUM_INPUTS)


def _unpack_triton(out: Tensor, weight: FourBitMatrix) -> None:
    tile = (16, 512)
    grid = tuple(map(triton.cdiv, weight.shape, tile))
    _unpack_kernel[grid](out, *weight.for_kernels, *weight.shape, *tile)


unpack = Op(_unpack_triton, _unpack_torch)
