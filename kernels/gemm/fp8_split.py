"""Splits each 16-bit activation into a high and a low e4m3 *term*: x = scale * (high + low / 16).

FP8 weights can then go to the tensor cores as they are: upcasting them takes longer than reading
them. W8A8 quantization would keep four bits of x. Each term has four and a token's scale is a power
of two, so together they keep all eight of bfloat16's, down to 2^-13 of the token's largest value.

The second term is free while a GEMM is bound by reading its weights. A large batch is bound by
arithmetic, and takes the high term alone, which is W8A8 with a scale for each token.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.gemm.fp8_weights import E4M3, Fp8Matrix
from outrider.kernels.gemm.matrix import Matrix
from outrider.kernels.pdl import pdl_options, pdl_trigger_and_wait

_MIN_BLOCK = 32  # the least K of an FP8 tensor core product
_SMALLEST_NORMAL = tl.constexpr(2.0**-6)  # of e4m3
_LOW_GAIN = tl.constexpr(16.0)  # the low term is stored that much larger, to stay in e4m3's range


class Activations(NamedTuple):
    values: Tensor  # [num_tokens * num_terms, num_inputs], as given or in e4m3
    scales: Tensor | None = None  # [num_tokens] float32, if in e4m3
    num_terms: int = 1


@triton.jit
def _exponent_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True) & 0x7F800000


@triton.jit
def round_as_e4m3(x: tl.tensor) -> tl.tensor:
    """Rounds within float32: ptxas 12.8 can read the wrong register to upcast a fresh downcast."""
    power = tl.maximum(_exponent_bits(x).to(tl.float32, bitcast=True), _SMALLEST_NORMAL)
    shifter = power * (3 << 19)  # so large that a sum with it keeps only four bits of x
    return (x + shifter) - shifter


@triton.jit
def _fp8_split_kernel(
    x_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    NUM_TERMS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_trigger_and_wait(USE_PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + token * SIZE + columns, columns < SIZE, other=0.0).to(tl.float32)
    # A NaN has the largest exponent, so its token gets an infinite scale, and NaN for a result.
    exponent = tl.maximum(tl.max(_exponent_bits(x)), 16 << 23)
    scale = exponent.to(tl.float32, bitcast=True) / 128
    x *= 1 / scale
    high = round_as_e4m3(x)
    pointers = terms_ptr + NUM_TERMS * token * SIZE + columns
    tl.store(pointers, high.to(tl.float8e4nv), columns < SIZE)
    if NUM_TERMS == 2:
        low = round_as_e4m3((x - high) * _LOW_GAIN)
        tl.store(pointers + SIZE, low.to(tl.float8e4nv), columns < SIZE)
    tl.store(scales_ptr + token, scale)


@triton.jit
def combine_terms(products: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Adds up and scales the terms' products: [tokens * terms, outputs] -> [tokens, outputs]"""
    if products.shape[0] > scales.shape[0]:
        gains = tl.where(tl.arange(0, products.shape[0]) % 2 == 0, 1.0, 1 / _LOW_GAIN)
        pairs = (products * gains[:, None]).reshape(scales.shape[0], 2, products.shape[1])
        products = tl.sum(pairs, 1)
    return products * scales[:, None]


def prepare_activations(x: Tensor, weight: Matrix, num_terms: int) -> Activations:
    """Splits x if `weight` allows. Otherwise the GEMM upcasts any FP8 weights, which is slower."""
    fits = isinstance(weight, Fp8Matrix) and (weight.block or _MIN_BLOCK) >= _MIN_BLOCK
    if not fits or x.dtype == torch.float32:
        return Activations(x)
    (num_tokens, num_inputs), block = x.shape, triton.next_power_of_2(x.shape[1])
    terms = x.new_empty(num_terms * num_tokens, num_inputs, dtype=E4M3)
    scales = x.new_empty(num_tokens, dtype=torch.float32)
    num_warps = min(max(block // 512, 1), 16)
    _fp8_split_kernel[(num_tokens,)](
        x, terms, scales, num_terms, num_inputs, block, num_warps=num_warps, **pdl_options(x)
    )
    return Activations(terms, scales, num_terms)
