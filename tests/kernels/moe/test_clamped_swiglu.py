import torch

from outrider.kernels.moe.clamped_swiglu import ClampedSwiGLU, clamped_swiglu
from tests.kernels.harness import assert_twins_agree, int32


def test_clamped_swiglu(dtype):
    gate_up, biases = (torch.randn(count, 2200).to(dtype) for count in (5, 3))
    gate_up[[0, 4]] = torch.nan  # never written, since their experts are another rank's
    activation = ClampedSwiGLU(biases, 1.7, 1.5)
    out = assert_twins_agree(clamped_swiglu, gate_up, int32([1, 4, 2, 3, 5]), 2, activation)
    assert out.any(1).tolist() == [False, True, True, True, False]
