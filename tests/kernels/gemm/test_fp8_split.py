import pytest
import torch

from outrider.kernels.gemm.fp8_split import prepare_activations
from outrider.kernels.gemm.fp8_weights import E4M3, Fp8Matrix
from outrider.kernels.gemm.scaled_mm import scaled_mm
from tests.kernels.harness import DEVICE, copy_to, uneven


def test_two_terms_keep_eight_bits_beside_an_outlier():
    x = torch.randn(3, 64).bfloat16().half()
    x[0], x[1], x[2, 5] = 0, x[1].abs().add(1).bfloat16().half() / 512, 1024
    x[2, x[2].abs() < 0.25] = 0.25
    ones = Fp8Matrix(torch.eye(64).to(E4M3), torch.ones(64, 1), None)
    assert scaled_mm.kernel(*copy_to((x, ones), DEVICE)).cpu().equal(x)


@pytest.mark.parametrize("size", [40, 300, 576, 2048, 4096, 7168, 14336])
def test_two_terms_add_up_at_every_size(size):
    """Each size is compiled apart, and the compiler has got some of them wrong."""
    x, weight = torch.randn(3, size).bfloat16().half(), Fp8Matrix.round(uneven(1, size))
    terms, scales, _ = copy_to(prepare_activations(*copy_to((x, weight), DEVICE), 2), "cpu")
    high, low = terms.float().view(3, 2, size).unbind(1)
    torch.testing.assert_close(high + low / 16, x / scales[:, None], rtol=0, atol=2**-14)

    alone = copy_to(prepare_activations(*copy_to((x, weight), DEVICE), 1), "cpu")
    assert alone.values.float().equal((x / alone.scales[:, None]).to(E4M3).float())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("num_tokens", [3, 70])
def test_an_activation_that_is_not_finite_spoils_its_own_token_alone(bad, num_tokens):
    x, weight = torch.randn(num_tokens, 64).half(), Fp8Matrix.round(uneven(20, 64))
    x[1, 7] = bad
    num_finite = scaled_mm.kernel(*copy_to((x, weight), DEVICE)).isfinite().sum(1).tolist()
    assert num_finite == [20, 0] + [20] * (num_tokens - 2)
