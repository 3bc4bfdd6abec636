from itertools import product

import pytest
import torch

from outrider.kernels.gemm.linear import linear, prepack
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


@pytest.mark.parametrize("num_tokens", [0, 1, 20, 99])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_arranged_weights_give_the_same_product(num_tokens, dtype):
    x, weight, bias = torch.randn(num_tokens, 300), torch.randn(500, 300) / 17, torch.randn(500)
    x, weight, bias = (tensor.to(dtype) for tensor in (x, weight, bias))
    expected = (x.float() @ weight.float().T + bias.float()).to(dtype)
    torch.testing.assert_close(linear(x, prepack(weight), bias), expected)


def test_onednn_sees_few_shapes(monkeypatch):
    counts, product = [], torch.ops.mkldnn._linear_pointwise

    def count(x, *others):
        counts.append(len(x))
        return product(x, *others)

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", count)
    weight = prepack(torch.randn(256, 256))
    for num_tokens in range(1, 513):
        assert len(linear.twin(torch.zeros(num_tokens, 256), weight)) == num_tokens
    assert counts[:16] == list(range(1, 17))
    assert len(set(counts)) == 16 + 5 * 8


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="needs bfloat16 instructions")
def test_a_cpu_that_serves_in_bfloat16_arranges_its_weights():
    assert prepack(torch.randn(500, 300).bfloat16()).is_mkldnn


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [1, 3, 20, 64])
@pytest.mark.parametrize("num_inputs", [576, 2048])
def test_linear_with_many_outputs(num_tokens, num_inputs):
    x, weight = torch.randn(num_tokens, num_inputs), torch.randn(9000, num_inputs)
    assert_twins_agree(linear, x.bfloat16(), (weight / num_inputs**0.5).bfloat16())
