"""FP8 weights: e4m3 values, with a scale for each row (per channel) or for each block of a row.

Block-quantized checkpoints share a scale among many rows. Here every row has its own copy, at 3%
more bytes for blocks of 128, so that matrices can be sharded and concatenated at any row.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from outrider.kernels.gemm.matrix import KernelWeights, QuantizedMatrix

E4M3 = torch.float8_e4m3fn
MIN_BLOCK = 16  # the least K of a tensor core product
_MAX_BLOCK = 256


@dataclass(frozen=True)
class Fp8Matrix(QuantizedMatrix):
    values: Tensor  # [num_outputs, num_inputs] e4m3
    scales: Tensor  # [num_outputs, num_blocks] float32
    block: int | None  # inputs that share a scale; None if a whole row does

    @classmethod
    def round(cls, matrix: Tensor, block: int | None = None) -> "Fp8Matrix":
        """Quantizes by absmax: each block's largest magnitude becomes e4m3's largest value."""
        num_inputs = matrix.shape[-1]
        size = block or num_inputs
        blocks = F.pad(matrix.float(), (0, -num_inputs % size)).unflatten(-1, (-1, size))
        scales = blocks.abs().amax(-1).clamp(min=1e-12) / torch.finfo(E4M3).max
        values = (blocks / scales[..., None]).flatten(-2)[..., :num_inputs]
        return cls(values.to(E4M3).contiguous(), scales, block)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.values.shape[1]

    @property
    def for_kernels(self) -> KernelWeights:
        return KernelWeights(self.values, self.scales, self.block)

    def dequantize(self) -> Tensor:
        scales = self.scales
        if self.block:
            scales = scales.repeat_interleave(self.block, 1)[:, : self.shape[1]]
        return self.values.float() * scales

    def columns(self, part: slice, device: torch.device) -> "Fp8Matrix":
        """Copies a column shard. Its block is a power of two, smaller if it starts mid-block."""
        start, stop, _ = part.indices(self.shape[1])
        scales, block = self.scales, None
        if self.block:
            block = math.gcd(self.block, start, _MAX_BLOCK)
            scales = scales[:, torch.arange(start, stop, block) // self.block]
        values, scales = (x.to(device, copy=True) for x in (self.values[:, part], scales))
        return Fp8Matrix(values.contiguous(), scales.contiguous(), block)
