"""Random weights, for `--load-format dummy`: as costly as real ones, and meaningless."""

import math

import torch
from torch import Tensor

from outrider.configs.models.quantization import FourBitConfig
from outrider.kernels.gemm.four_bit_weights import Codes
from outrider.kernels.gemm.fp8_weights import E4M3
from outrider.workers.weights.source import Weights


class RandomWeights(Weights):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._generator = torch.Generator(device).manual_seed(0)

    def check_all_read(self, *ignored: str, prefix: str = "") -> None:
        return

    def _fetch(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        size = torch.empty(shape, device="meta")[part].shape
        tensor = torch.empty(size, device=self.device, dtype=self.dtype)
        if name.endswith("norm.weight"):
            return tensor.fill_(1)
        return tensor.uniform_(-0.02, 0.02, generator=self._generator)

    def _fetch_4_bit(
        self, layer: str, shape: tuple[int, int], rows: slice, four_bit: FourBitConfig | None
    ) -> Codes | None:
        if not (four_bit and four_bit.applies_to(layer)):
            return None
        num_rows, num_inputs = len(range(shape[0])[rows]), shape[1]
        codes = torch.empty(num_rows, num_inputs, dtype=torch.uint8, device=self.device)
        codes.random_(16, generator=self._generator)
        groups = (num_rows, num_inputs // math.gcd(num_inputs, four_bit.group_size))
        # The scales make the weights about as large as the unquantized ones.
        if four_bit.encoding == "int4":
            zeros = codes.new_empty(groups).random_(7, 9, generator=self._generator)
            return Codes(codes, codes.new_full(groups, 2**-9, dtype=self.dtype), "int4", zeros)
        if four_bit.encoding == "mxfp4":
            return Codes(codes, codes.new_full(groups, 127 - 8), "mxfp4")
        ones = torch.ones(groups, device=self.device).to(E4M3).view(torch.uint8)
        row_scales = codes.new_full((num_rows, 1), 2**-8, dtype=torch.float32)
        return Codes(codes, ones, "nvfp4", row_scales=row_scales)
