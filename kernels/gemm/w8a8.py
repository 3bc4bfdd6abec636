"""W8A8 GEMM for large batches, by `torch._scaled_mm`, which is about twice as fast as Triton."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from outrider.kernels.gemm.fp8_split import prepare_activations
from outrider.kernels.gemm.fp8_weights import Fp8Matrix

_BLOCK = 128


@cache
def _has_block_scales(device: torch.device) -> bool:
    """cuBLAS has them on Hopper alone, from CUDA 12.9 on."""
    version = tuple(map(int, (torch.version.cuda or "0").split(".")))
    return torch.cuda.get_device_capability(device)[0] == 9 and version >= (12, 9)


def fits_w8a8_gemm(x: Tensor, weight: Fp8Matrix) -> bool:
    num_outputs, num_inputs = weight.shape
    if not x.is_cuda or x.dtype != torch.bfloat16 or num_outputs % 16:
        return False
    if weight.block is None:
        return num_inputs % 16 == 0
    return weight.block == _BLOCK and num_inputs % _BLOCK == 0 and _has_block_scales(x.device)


def w8a8_gemm(
    x: Tensor,  # [num_tokens, num_inputs]
    weight: Fp8Matrix,  # [num_outputs, num_inputs]
) -> Tensor:
    num_tokens, is_rowwise = len(x), weight.block is None
    if not is_rowwise and num_tokens % 4:  # cuBLAS reads the scales 16 bytes at a time
        x = F.pad(x, (0, 0, 0, -num_tokens % 4))
    values, scales, _ = prepare_activations(x, weight, num_terms=1)
    assert scales is not None
    x_scales, weight_scales = scales[:, None], weight.scales.view(1, -1)
    if not is_rowwise:  # [num_tokens, num_blocks] and [num_blocks, num_outputs], block by block
        x_scales = scales.repeat(weight.scales.shape[1], 1).T
        weight_scales = weight.scales.T.contiguous()
    # The fast accumulator keeps 14 bits, and the operands have four.
    out = torch._scaled_mm(
        values, weight.values.T, x_scales, weight_scales, None, None, x.dtype, is_rowwise
    )
    return out[:num_tokens]
