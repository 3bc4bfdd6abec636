"""A linear layer's weights in any format: a plain tensor, or a quantized matrix."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor


class KernelWeights(NamedTuple):
    """A matrix as the GEMM kernels take it."""

    values: Tensor
    scales: Tensor | None = None
    block: int | None = None  # inputs that share a scale; None if a whole row does
    encoding: str | None = None  # of 4-bit values. Only those may have `row_scales`
    row_scales: Tensor | None = None


@dataclass(frozen=True)
class QuantizedMatrix(ABC):
    """Each of its tensors has a row for each output, so it can be cut or joined at any row."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """(num_outputs, num_inputs)"""

    @property
    @abstractmethod
    def for_kernels(self) -> KernelWeights: ...

    @abstractmethod
    def dequantize(self) -> Tensor:
        """In float32."""

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}

    @property
    def format(self) -> Hashable:
        """Matrices of one format can be joined."""
        return type(self), *(getattr(field, "dtype", field) for field in vars(self).values())

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.tensors.values())

    def __getitem__(self, rows: slice) -> Self:
        return replace(self, **{name: x[rows] for name, x in self.tensors.items()})


Matrix = Tensor | QuantizedMatrix


def for_kernels(matrix: Matrix) -> KernelWeights:
    return KernelWeights(matrix) if isinstance(matrix, Tensor) else matrix.for_kernels


def dequantize(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    return (matrix if isinstance(matrix, Tensor) else matrix.dequantize()).to(dtype)


def concat_rows(parts: Sequence[Matrix], dtype: torch.dtype) -> Matrix:
    """The result is quantized if all the parts are, in one format. Otherwise it is in `dtype`."""
    quantized = [part for part in parts if isinstance(part, QuantizedMatrix)]
    if len(quantized) < len(parts) or len({part.format for part in quantized}) > 1:
        plain = [dequantize(part, dtype) for part in parts]
        return torch.cat(plain) if len(plain) > 1 else plain[0]
    joined = {  # as bytes, which torch can concatenate on any device
        name: torch.cat([part.tensors[name].view(torch.uint8) for part in quantized]).view(x.dtype)
        for name, x in quantized[0].tensors.items()
    }
    return replace(quantized[0], **joined)
