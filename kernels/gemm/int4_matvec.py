"""GEMV with int4 weights in groups of 128: one token, without the tensor cores.

A code that is masked out of its word is, as it stands, a subnormal float32. So a weight costs one
AND and one multiply-add, with x scaled up to match. A group's scale and zero apply to its sum.
As in matvec.py, the first weights are read before the kernel that makes x has ended (PDL).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.gemm.four_bit_weights import UNIT, ZERO_BITS, FourBitMatrix
from outrider.kernels.gemm.matvec import block_rows, store_block
from outrider.kernels.pdl import pdl_options, pdl_trigger, pdl_wait

_X_GAIN = tl.constexpr(2.0**90)  # so that a product is a normal number
_SUM_GAIN = tl.constexpr(2.0**59)  # the two undo the 2^-149 of a subnormal's last bit


def fits_int4_matvec(x: Tensor, weight: FourBitMatrix) -> bool:
    return len(x) == 1 and weight.encoding == "int4" and weight.group == UNIT


@triton.jit
def _load_words(
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rows: tl.tensor,  # [rows, 1]
    start: tl.constexpr,
    NUM_WORDS: tl.constexpr,
    SCALE_WORDS: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
) -> tl.tuple:
    """A thread loads a *vector* of four 32-bit words. Returns each of those, and their scale word.

    All five are [rows, vectors].
    """
    places = start + tl.arange(0, BLOCK_WORDS)[None, :]
    pointers = values_ptr.to(tl.pointer_type(tl.uint32)) + rows * NUM_WORDS + places
    words = tl.load(pointers, places < NUM_WORDS, 0, eviction_policy="evict_first")
    evens, odds = words.reshape(rows.shape[0], BLOCK_WORDS // 4, 2, 2).split()
    first, third = evens.split()
    second, fourth = odds.split()
    # Flat, so that each thread gets the scales of its own vectors.
    firsts = start + tl.arange(0, BLOCK_WORDS // 4)[None, :] * 4
    groups = rows * SCALE_WORDS + tl.minimum(firsts, NUM_WORDS - 1) // 16
    scales = tl.load(scales_ptr + groups.reshape(groups.numel)).reshape(groups.shape)
    return (first, second, third, fourth), scales


@triton.jit
def _int4_matvec_kernel(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    NUM_OUTPUTS: tl.constexpr,
    NUM_WORDS: tl.constexpr,  # of 8 inputs
    SCALE_WORDS: tl.constexpr,
    IS_GATED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    rows = block_rows(NUM_OUTPUTS, IS_GATED, BLOCK_ROWS)[:, None]
    next_tile = _load_words(values_ptr, scales_ptr, rows, 0, NUM_WORDS, SCALE_WORDS, BLOCK_WORDS)
    pdl_wait(USE_PDL)
    pdl_trigger(USE_PDL)

    vectors = tl.arange(0, BLOCK_WORDS // 4)
    # Of neighbouring inputs, in the order that four_bit_weights.py describes.
    pair_ptrs = x_ptr + (vectors // 4 * 128 + vectors % 4 * 2)[:, None] + tl.arange(0, 2)[None, :]
    totals = tl.zeros([BLOCK_ROWS, BLOCK_WORDS // 4], tl.float32)
    for start in tl.static_range(0, NUM_WORDS, BLOCK_WORDS):
        words, scales = next_tile
        if start + BLOCK_WORDS < NUM_WORDS:
            next_tile = _load_words(
                values_ptr, scales_ptr, rows, start + BLOCK_WORDS,
                NUM_WORDS, SCALE_WORDS, BLOCK_WORDS,
            )  # fmt: skip
        inside = (4 * vectors < NUM_WORDS - start)[:, None]
        sums, x_sums = tl.zeros(totals.shape, tl.float32), tl.zeros(vectors.shape, tl.float32)
        for word in tl.static_range(4):
            halves = (words[word], words[word] >> 16)
            for nibble in tl.static_range(4):
                pairs = tl.load(pair_ptrs + (8 * start + 32 * word + 8 * nibble), inside, 0.0)
                x = pairs.to(tl.float32).split()
                for half in tl.static_range(2):
                    codes = (halves[half] & 15 << 4 * nibble).to(tl.float32, bitcast=True)
                    sums = tl.fma(codes, (x[half] * (_X_GAIN / 16**nibble))[None, :], sums)
                    x_sums += x[half]
        sums = sums * _SUM_GAIN - (scales & ZERO_BITS).to(tl.float32) * x_sums[None, :]
        totals += sums * (scales & ~ZERO_BITS).to(tl.float32, bitcast=True)

    store_block(out_ptr, tl.sum(totals, 1), x_ptr.dtype.element_ty, NUM_OUTPUTS, IS_GATED)


def _tiling(num_rows: int, num_words: int) -> tuple[int, int]:
    """Returns a tile's rows, and its warps, each of which reads 128 words of a row at a time."""
    rows, most_warps = (16, 8) if num_words > 1024 else (8, 4) if num_rows > 8192 else (16, 4)
    return rows, min(triton.next_power_of_2(triton.cdiv(num_words, 128)), most_warps)


def int4_matvec(x: Tensor, weight: FourBitMatrix, is_gated: bool, dtype: torch.dtype) -> Tensor:
    num_rows, num_words = weight.shape[0], weight.shape[1] // 8
    out = x.new_empty(1, num_rows // (1 + is_gated), dtype=dtype)
    tile_rows, num_warps = _tiling(num_rows, num_words)
    _int4_matvec_kernel[(triton.cdiv(num_rows, tile_rows),)](
        x,
        weight.values,
        weight.scales,
        out,
        out.shape[1],
        num_words,
        weight.scales.shape[1],
        is_gated,
        tile_rows,
        128 * num_warps,
        num_warps=num_warps,
        **pdl_options(x),
    )
    return out
