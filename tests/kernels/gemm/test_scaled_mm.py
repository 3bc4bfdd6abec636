from itertools import product

import pytest
import torch

from outrider.kernels.gemm.fp8_weights import E4M3, Fp8Matrix
from outrider.kernels.gemm.scaled_mm import scaled_mm
from tests.kernels.harness import assert_twins_agree, uneven
from tests.kernels.pairwise import DTYPES, pairwise


@pairwise(
    ("dtype", "num_tokens", "block", "is_gated"),
    (
        (dtype, num_tokens, *kind)
        for dtype, num_tokens in product(DTYPES, [1, 40, 140])
        for kind in [(None, False), (None, True), (128, True)]
    ),
)
def test_scaled_mm(dtype, num_tokens, block, is_gated):
    x, weight = torch.randn(num_tokens, 300), Fp8Matrix.round(uneven(72, 300), block)
    if num_tokens > 64 and dtype != torch.float32:  # W8A8, which is exact for these values
        x = x.to(E4M3)
    assert_twins_agree(scaled_mm, x.to(dtype), weight, is_gated)


@pytest.mark.gpu
@pytest.mark.parametrize("block", [None, 128])
@pytest.mark.parametrize("shape", [(96, 1024), (2112, 384), (256, 128)])
@pytest.mark.parametrize("num_tokens", [65, 128, 1031])
def test_torchs_w8a8(num_tokens, shape, block):
    x = torch.randn(num_tokens, shape[1]).to(E4M3).float() / 2 ** torch.randint(4, (num_tokens, 1))
    weight = Fp8Matrix.round(uneven(*shape), block)
    assert_twins_agree(scaled_mm, x.bfloat16(), weight, num_tokens == 128)


def test_blocks_too_short_for_an_fp8_product(dtype):
    assert_twins_agree(scaled_mm, torch.randn(3, 80).to(dtype), Fp8Matrix.round(uneven(20, 80), 16))


@pytest.mark.parametrize("block", [None, 128])
def test_one_token_with_rows_of_several_tiles(dtype, block):
    weight = Fp8Matrix.round(uneven(6, 9000), block)
    assert_twins_agree(scaled_mm, torch.randn(1, 9000).to(dtype), weight, True)


def test_every_fp8_value_is_read_exactly(dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    values = codes.masked_fill(codes % 128 == 127, 0).view(E4M3).view(16, 16)  # but for NaN
    weight = Fp8Matrix(values, torch.full((16, 1), 2.0**9), None)
    assert_twins_agree(scaled_mm, torch.eye(16).to(dtype), weight, False, torch.float32)


@pytest.mark.parametrize("num_tokens", [1, 3, 100, 600])
def test_a_float32_result_is_never_rounded(dtype, num_tokens):
    x, weight = torch.randn(num_tokens, 300).to(dtype), uneven(20, 300).to(dtype)
    assert assert_twins_agree(scaled_mm, x, weight, False, torch.float32).dtype == torch.float32
