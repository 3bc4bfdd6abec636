from itertools import product

import pytest
import torch

from outrider.kernels.gemm.linear import linear
from tests.kernels.harness import assert_twins_agree
from tests.kernels.pairwise import DTYPES, pairwise


@pairwise(
    ("dtype", "num_tokens", "is_gated", "has_bias", "sizes"),
    product(DTYPES, [1, 20, 64, 65], [False, True], [False, True], [(144, 592), (48, 2064)]),
)
def test_linear(dtype, num_tokens, is_gated, has_bias, sizes):
    num_outputs, num_inputs = sizes
    x, weight = torch.randn(num_tokens, num_inputs), torch.randn(num_outputs, num_inputs)
    bias = torch.randn(num_outputs).to(dtype) if has_bias else None
    assert_twins_agree(linear, x.to(dtype), (weight / num_inputs**0.5).to(dtype), bias, is_gated)


@pytest.mark.gpu
@pairwise(
    ("dtype", "num_tokens", "is_gated", "has_bias", "sizes"),
    product(
        [torch.float16, torch.bfloat16],
        [2, 8, 13, 32],
        [False, True],
        [False, True],
        [(150, 32), (144, 592), (70, 1552), (48, 2064), (4200, 2064), (30, 8400)],
    ),
)
def test_skinny_gemm(dtype, num_tokens, is_gated, has_bias, sizes):
    num_outputs, num_inputs = sizes
    x, weight = torch.randn(num_tokens, num_inputs), torch.randn(num_outputs, num_inputs)
    bias = torch.randn(num_outputs).to(dtype) if has_bias else None
    weight = (weight / num_inputs**0.5).to(dtype)
    assert_twins_agree(linear, x.to(dtype), weight, bias, is_gated, num_tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [1, 3, 20, 64])
@pytest.mark.parametrize("num_inputs", [576, 2048])
def test_linear_with_many_outputs(num_tokens, num_inputs):
    x, weight = torch.randn(num_tokens, num_inputs), torch.randn(9000, num_inputs)
    assert_twins_agree(linear, x.bfloat16(), (weight / num_inputs**0.5).bfloat16())
