"""4-bit weights: a code for each weight, and a scale for each group of a row's inputs.

| encoding | a code is     | a scale is     | and a weight is          |
| int4     | an integer    | a float        | (code - zero) * scale    |
| mxfp4    | an e2m1 float | a power of two | code * scale             |
| nvfp4    | an e2m1 float | an e4m3 float  | code * scale * row_scale |

Every checkpoint's layout is repacked into one. A *unit* is 16 inputs in 8 bytes: the low nibbles
hold its first 8 inputs, and the high nibbles the rest. A kernel then multiplies by each half of a
byte in turn, and never has to interleave them.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.configs.models.quantization import Encoding
from outrider.kernels.dispatch import Op
from outrider.kernels.gemm.matrix import KernelWeights, QuantizedMatrix

UNIT = 16
_MAX_GROUP = 128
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
        numbers = scales.new_tensor([*_FP4_MAGNITUDES, *(-value for value in _FP4_MAGNITUDES)])
        return numbers[groups.int()].mul_(scales[..., None]).flatten(1)

    def pack(self, columns: slice) -> "FourBitMatrix | None":
        """A column shard, with smaller groups if it cuts one. None if it would cut a unit."""
        start, stop, _ = columns.indices(self.codes.shape[1])
        whole = self.codes.shape[1] // self.scales.shape[1]
        if (group := math.gcd(whole, start, stop, _MAX_GROUP)) < UNIT:
            return None
        groups = torch.arange(start, stop, group, device=self.codes.device) // whole
        low, high = self.codes[:, columns].unflatten(1, (-1, 2, UNIT // 2)).unbind(2)
        return FourBitMatrix(
            (low | high << 4).flatten(1).contiguous(),
            self.scales[:, groups].contiguous(),
            self.encoding,
            None if self.zeros is None else self.zeros[:, groups].contiguous(),
            None if self.row_scales is None else self.row_scales.repeat(1, 1),
        )


@dataclass(frozen=True)
class FourBitMatrix(QuantizedMatrix):
    values: Tensor  # [num_outputs, num_inputs / 2] uint8. The other fields are as in `Codes`
    scales: Tensor
    encoding: Encoding
    zeros: Tensor | None
    row_scales: Tensor | None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), 2 * self.values.shape[1]

    @property
    def for_kernels(self) -> KernelWeights:
        group, others = self.shape[1] // self.scales.shape[1], (self.zeros, self.row_scales)
        return KernelWeights(self.values, self.scales, group, self.encoding, *others)

    @property
    def format(self) -> tuple[object, ...]:
        return super().format, self.scales.shape[1]

    def dequantize(self) -> Tensor:
        units = self.values.unflatten(1, (-1, UNIT // 2))
        codes = torch.cat([units & 15, units >> 4], dim=2).flatten(1)
        return Codes(codes, self.scales, self.encoding, self.zeros, self.row_scales).dequantize()


@triton.jit
def low_nibble_inputs(BLOCK_INPUTS: tl.constexpr) -> tl.tensor:
    """The input in each byte's low nibble. The one in its high nibble is 8 later."""
    places = tl.arange(0, BLOCK_INPUTS // 2)
    return places // 8 * 16 + places % 8


@triton.jit
def _decode(codes: tl.tensor, IS_INTEGER: tl.constexpr) -> tl.tensor:
    """Places the bits in a float, which is far faster than converting an integer."""
    codes = codes.to(tl.int32)
    if IS_INTEGER:
        numbers = ((codes << 19) + 0x41800000).to(tl.float32, bitcast=True)  # 16 + code
    else:
        bits = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.uint16)
        numbers = bits.to(tl.float16, bitcast=True).to(tl.float32)  # the code's value / 2^14
    return numbers


@triton.jit
def load_four_bit_tile(
    weight_ptrs: tl.tuple,  # the values, scales and zeros
    rows: tl.tensor,  # [rows] int64
    start: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    ENCODING: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> tl.tuple:
    """The weights in the low and the high nibbles, less any row scale: [rows, inputs / 2] each.

    A row scale is left to the caller, because in 16 bits a product with it could underflow.
    """
    values_ptr, scales_ptr, zeros_ptr = weight_ptrs
    SPAN: tl.constexpr = min(GROUP, BLOCK_INPUTS)  # the tile's inputs that share a scale
    places = start // 2 + tl.arange(0, BLOCK_INPUTS // 2)[None, :]
    values = tl.load(
        values_ptr + rows[:, None] * (NUM_INPUTS // 2) + places, places < NUM_INPUTS // 2, other=0
    )
    values = values.reshape(rows.shape[0], BLOCK_INPUTS // SPAN, SPAN // 2)
    groups = start // GROUP + tl.arange(0, BLOCK_INPUTS // SPAN)[None, :]
    offsets, inside = rows[:, None] * (NUM_INPUTS // GROUP) + groups, groups < NUM_INPUTS // GROUP
    scales = tl.load(scales_ptr + offsets, inside, other=0)[:, :, None]
    low, high = _decode(values & 15, ENCODING == "int4"), _decode(values >> 4, ENCODING == "int4")
    if ENCODING == "int4":
        zeros = _decode(tl.load(zeros_ptr + offsets, inside, other=0), True)[:, :, None]
        low, high, scales = low - zeros, high - zeros, scales.to(tl.float32)
    elif ENCODING == "mxfp4":
        scales = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True) * 2.0**14
    else:  # e4m3's bits in a float16 are its value / 2^8
        scales = (scales.to(tl.uint16) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**22
    return (
        (low * scales).reshape(rows.shape[0], BLOCK_INPUTS // 2),
        (high * scales).reshape(rows.shape[0], BLOCK_INPUTS // 2),
    )


def _unpack_torch(
    out: Tensor,  # [num_outputs, num_inputs]
    weight: FourBitMatrix,
) -> None:
    """Dequantizes a whole matrix into `out`."""
    out.copy_(weight.dequantize())


@triton.jit
def _unpack_kernel(
    out_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    GROUP: tl.constexpr,
    ENCODING: tl.constexpr,
    zeros_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    NUM_OUTPUTS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    rows, start = tl.minimum(rows, NUM_OUTPUTS - 1).to(tl.int64), tl.program_id(1) * BLOCK_INPUTS
    low, high = load_four_bit_tile(
        (values_ptr, scales_ptr, zeros_ptr), rows, start, NUM_INPUTS, GROUP, ENCODING, BLOCK_INPUTS
    )
    if row_scales_ptr is not None:
        row_scales = tl.load(row_scales_ptr + rows)[:, None]
        low, high = low * row_scales, high * row_scales
    inputs = start + low_nibble_inputs(BLOCK_INPUTS)[None, :]
    out_ptrs = out_ptr + rows[:, None] * NUM_INPUTS + inputs
    inside = inputs // 8 < NUM_INPUTS // 8
    tl.store(out_ptrs, low, inside)
    tl.store(out_ptrs + 8, high, inside)


def _unpack_triton(out: Tensor, weight: FourBitMatrix) -> None:
    tile = (16, 512)
    grid = tuple(map(triton.cdiv, weight.shape, tile))
    _unpack_kernel[grid](out, *weight.for_kernels, *weight.shape, *tile)


unpack = Op(_unpack_triton, _unpack_torch)
