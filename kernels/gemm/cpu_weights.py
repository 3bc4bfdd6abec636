"""A CPU's weights, prepacked for its GEMM library.

BLAS would repack them in every product of several tokens, which doubles the time.
"""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

_MIN_ELEMENTS = 2**16
_FLOAT16_STEP = 2**-24  # between its smallest numbers


class CpuWeights(ABC):
    @abstractmethod
    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """[num_tokens, num_inputs] -> [num_tokens, num_outputs]"""

    @abstractmethod
    def unpack(self) -> Tensor: ...


class _OneDnnWeights(CpuWeights):
    def __init__(self, weight: Tensor) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        # One of eight sizes per doubling: oneDNN keeps over 1 MiB of code for each size.
        num_extra = -len(x) % (1 << max(len(x).bit_length() - 4, 0))
        padded = F.pad(x, (0, 0, 0, num_extra)) if num_extra else x
        out = torch.ops.mkldnn._linear_pointwise(padded, self._packed, bias, "none", [], "")
        return out[: len(x)]

    def unpack(self) -> Tensor:
        return self._packed.to_dense()


class _Float16Weights(CpuWeights):
    """FBGEMM widens them as it reads, so a float32 product reads half the bytes."""

    def __init__(self, weight: Tensor) -> None:
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight, None)

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        out = torch.ops.quantized.linear_dynamic_fp16(x, self._packed)
        return out if bias is None else out.add_(bias)

    def unpack(self) -> Tensor:
        return torch.ops.quantized.linear_unpack_fp16(self._packed)[0].float()


def prepack(weight: Tensor) -> Tensor | CpuWeights:
    """The weight itself on a GPU, or where no library would gain."""
    if not (
        weight.is_cpu and weight.numel() >= _MIN_ELEMENTS and torch.backends.mkldnn.is_available()
    ):
        return weight
    if weight.dtype == torch.float32:
        has_fbgemm = "fbgemm" in torch.backends.quantized.supported_engines
        return (_Float16Weights if has_fbgemm and _has_16_bits(weight) else _OneDnnWeights)(weight)
    is_native = weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return _OneDnnWeights(weight) if is_native else weight


def _has_16_bits(weight: Tensor) -> bool:
    """Whether float16 holds it, as it does a 16-bit checkpoint's, but for values under 2^-17."""
    return bool(weight.half().float().sub_(weight).abs_().max() <= _FLOAT16_STEP / 2)
