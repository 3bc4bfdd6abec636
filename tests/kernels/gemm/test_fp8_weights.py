import pytest
import torch

from outrider.kernels.gemm.fp8_weights import Fp8Matrix
from outrider.kernels.gemm.matrix import concat_rows, dequantize
from tests.kernels.harness import uneven


@pytest.mark.parametrize("block", [None, 128])
def test_rounding_keeps_four_bits(block):
    matrix = uneven(9, 300)
    matrix[0] = 0
    rounded = dequantize(Fp8Matrix.round(matrix, block), torch.float32)
    torch.testing.assert_close(rounded, matrix, rtol=2**-4, atol=1e-6)


@pytest.mark.parametrize(("start", "block"), [(0, 128), (128, 128), (192, 64), (100, 4)])
def test_columns_keep_their_scales(start, block):
    whole = Fp8Matrix.round(uneven(9, 500), 128)
    part = whole.columns(slice(start, 450), torch.device("cpu"))
    assert part.block == block
    assert dequantize(part, torch.float32).equal(dequantize(whole, torch.float32)[:, start:450])


def test_only_like_matrices_are_concatenated_in_fp8():
    first, second, by_row = (Fp8Matrix.round(uneven(3, 64), block) for block in (32, 32, None))
    for other, kind in ((second, Fp8Matrix), (by_row, torch.Tensor), (uneven(2, 64), torch.Tensor)):
        joined = concat_rows([first, other], torch.float32)
        expected = torch.cat([dequantize(part, torch.float32) for part in (first, other)])
        assert isinstance(joined, kind)
        assert dequantize(joined, torch.float32).equal(expected)
