"""4-bit weights: a code for each weight, and a scale for each group of a row's inputs.

| encoding | a code is     | a scale is     | and a weight is          |
| int4     | an integer    | a float        | (code - zero) * scale    |
| mxfp4    | an e2m1 float | a power of two | code * scale             |
| nvfp4    | an e2m1 float | an e4m3 float  | code * scale * row_scale |

Every checkpoint's layout is repacked into one, which costs the tensor cores' threads few
instructions to decode:

- A *unit* is 128 inputs in 32 words of 16 bits. Nibble i of word 8t + 2r + e holds input
  32r + 8i + 2t + e, so thread t of a row's four reads its own inputs as 16 bytes.
- Scales are in 32-bit words, the least that Triton's pipeline copies. For int4 a word is a
  float32, with the zero in its last bits. For FP4 it is four *scale bytes*.
- An FP4 code placed in a bfloat16 is 2^126 times too small. So its scale is stored near 2^126, as
  a few of a bfloat16's bits, and the row scale makes up the difference.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from outrider.configs.models.quantization import Encoding
from outrider.kernels.gemm.matrix import KernelWeights, QuantizedMatrix

UNIT = 128
_MIN_GROUP = 16
ZERO_BITS = tl.constexpr(31)  # GPTQ's zeros reach 16
_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # the fourth bit is the sign
_MXFP4_BIAS = 127


class Codes(NamedTuple):
    """4-bit weights with a byte for each code: the form between a checkpoint's and the kernels'."""

    codes: Tensor  # [num_outputs, num_inputs] uint8
    scales: Tensor  # [num_outputs, num_groups]: floats for int4, and otherwise their bits as uint8
    encoding: Encoding
    zeros: Tensor | None = None  # [num_outputs, num_groups] uint8, for int4
    row_scales: Tensor | None = None  # [num_outputs, 1] float32, for nvfp4

    def rows(self, part: slice) -> "Codes":
        fields: list[Any] = [x[part] if isinstance(x, Tensor) else x for x in self]
        return Codes(*fields)

    def dequantize(self) -> Tensor:
        groups = self.codes.unflatten(1, (self.scales.shape[1], -1))
        if self.zeros is not None:
            return ((groups.float() - self.zeros[..., None]) * self.scales[..., None]).flatten(1)
        if self.row_scales is None:
            scales = torch.exp2(self.scales.float() - _MXFP4_BIAS)
        else:
            scales = self.scales.view(torch.float8_e4m3fn).float() * self.row_scales
        return _scaled_fp4(groups, scales)

    def pack(self, columns: slice) -> "FourBitMatrix | None":
        """A column shard, with smaller groups if it cuts one. None if they would be too small."""
        start, stop, _ = columns.indices(self.codes.shape[1])
        whole = self.codes.shape[1] // self.scales.shape[1]
        if (group := math.gcd(whole, start, stop, _max_group(self.encoding))) < _MIN_GROUP:
            return None
        groups = torch.arange(start, stop, group, device=self.codes.device) // whole
        codes, scales, row_scales = self.codes[:, columns], self.scales[:, groups], None
        if self.zeros is not None:
            # A 16-bit scale has these bits free, and a float32 one is rounded to free them.
            rounded = scales.float().view(torch.int32) + 16 & ~ZERO_BITS.value
            scales = rounded | self.zeros[:, groups]
        elif self.row_scales is None:
            largest = scales.amax(1, keepdim=True)
            row_scales = torch.exp2(largest.float() - _MXFP4_BIAS)
            scales = (scales.int() - largest + _MXFP4_BIAS + 126).clamp(min=0).byte()
        else:
            codes = codes * (scales > 0).repeat_interleave(group, dim=1)  # a scale byte is never 0
            raised = (scales.view(torch.float8_e4m3fn).float() * 2.0**118).bfloat16()
            shift, base = scale_byte_format(self.encoding)
            scales = (raised.view(torch.int16) - base >> shift).byte()
            row_scales = self.row_scales * 2.0**8
        scales = _pad_columns(scales.contiguous().view(torch.uint8), 16).view(torch.int32)
        units = _pad_columns(codes, UNIT).unflatten(1, (-1, 4, 4, 4, 2))  # r, i, t, e
        a, b, c, d = units.permute(3, 0, 1, 4, 2, 5)
        values = torch.stack([a | b << 4, c | d << 4], dim=-1).flatten(1).view(torch.int16)
        return FourBitMatrix(values, scales, row_scales, self.encoding, stop - start, group)


def _scaled_fp4(groups: Tensor, scales: Tensor) -> Tensor:
    numbers = scales.new_tensor([*_FP4_MAGNITUDES, *(-value for value in _FP4_MAGNITUDES)])
    return numbers[groups.int()].mul_(scales[..., None]).flatten(1)


def _max_group(encoding: Encoding) -> int:
    """A unit has whole words of scales."""
    return UNIT if encoding == "int4" else UNIT // 4


@triton.constexpr_function
def scale_byte_format(encoding: str) -> tuple[int, int]:
    """The bfloat16's bits are (byte << shift) + base. NVFP4's keeps three of the mantissa."""
    return (7, 0) if encoding == "mxfp4" else (4, 223 << 7)


def _pad_columns(x: Tensor, multiple: int) -> Tensor:
    return F.pad(x, (0, -x.shape[1] % multiple))


@dataclass(frozen=True)
class FourBitMatrix(QuantizedMatrix):
    values: Tensor  # [num_outputs, 32 * num_units] int16
    scales: Tensor  # [num_outputs, num_words] int32
    row_scales: Tensor | None
    encoding: Encoding
    num_inputs: int
    group: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.num_inputs

    @property
    def for_kernels(self) -> KernelWeights:
        return KernelWeights(self.values, self.scales, self.group, self.encoding, self.row_scales)

    def dequantize(self) -> Tensor:
        units = self.values.unflatten(1, (-1, 4, 4, 2)).transpose(2, 3)  # r, t, e
        codes = torch.stack([(units >> shift & 15).byte() for shift in (0, 4, 8, 12)], dim=3)
        groups = codes.flatten(1)[:, : self.num_inputs].unflatten(1, (-1, self.group))
        if self.row_scales is None:
            words = self.scales[:, : groups.shape[1], None]
            scales = (words & ~ZERO_BITS.value).view(torch.float32)
            return ((groups - (words & ZERO_BITS.value)) * scales).flatten(1)
        shift, base = scale_byte_format(self.encoding)
        bits = (self.scales.view(torch.uint8)[:, : groups.shape[1]].short() << shift) + base
        return _scaled_fp4(groups, bits.view(torch.bfloat16).float() * 2.0**-126 * self.row_scales)


@triton.constexpr_function
def row_words(num_inputs: int, group: int, encoding: str) -> tuple[int, int]:
    """The length of a row of values, and of a row of scales."""
    scale_bytes = num_inputs // group * (4 if encoding == "int4" else 1)
    return -(-num_inputs // UNIT) * 32, -(-scale_bytes // 16) * 4
