"""Batch-invariant GEMM: a token's bits do not depend on the other tokens.

cuBLAS uses split-K when the tokens are few, and `matvec` splits a sum among threads. The two
kernels used here never do: they add a fixed count of inputs at a time, in order, whatever the tile.
"""

import torch
from torch import Tensor

from outrider.kernels.dispatch import Op
from outrider.kernels.gemm.fp8_split import prepare_activations
from outrider.kernels.gemm.linear import fits_small_batch_gemm, small_batch_gemm
from outrider.kernels.gemm.matrix import Matrix
from outrider.kernels.gemm.scaled_mm import scaled_mm, tiled_gemm


def _batch_invariant_linear_triton(
    x: Tensor, weight: Matrix, is_gated: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    if isinstance(weight, Tensor) and dtype is None and fits_small_batch_gemm(x):
        return small_batch_gemm(x, weight, is_gated)
    activations = prepare_activations(x, weight, num_terms=2)
    return tiled_gemm(activations, weight, is_gated, dtype or x.dtype, batch_invariant=True)


batch_invariant_linear = Op(_batch_invariant_linear_triton, scaled_mm.twin)
