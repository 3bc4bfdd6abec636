import pytest
import torch

from outrider.kernels.gemm.cpu_weights import CpuWeights, prepack
from outrider.kernels.gemm.linear import linear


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
    assert isinstance(prepack(torch.randn(500, 300).bfloat16()), CpuWeights)


@pytest.mark.skipif("fbgemm" not in torch.backends.quantized.supported_engines, reason="needs x86")
@pytest.mark.parametrize("num_tokens", [0, 1, 20])
@pytest.mark.parametrize(("odd_one", "is_halved"), [(1e-9, True), (0.1, False), (2.0**17, False)])
def test_float32_weights_are_halved_only_if_that_keeps_them(num_tokens, odd_one, is_halved):
    x, weight = torch.randn(num_tokens, 300), (torch.randn(500, 300) / 17).bfloat16().float()
    weight[7, 7], bias = odd_one, torch.randn(500)
    packed = prepack(weight)
    assert (type(packed).__name__ == "_Float16Weights") == is_halved
    torch.testing.assert_close(packed.unpack(), weight, atol=2**-25, rtol=0)
    torch.testing.assert_close(linear(x, packed, bias), x @ weight.T + bias)
