"""A source of weights, from which a rank reads only its own shards."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from outrider.configs.errors import ConfigError
from outrider.configs.models.quantization import FourBitConfig, Fp8Config
from outrider.kernels.dispatch import supports_fp8
from outrider.kernels.gemm.four_bit_weights import Codes
from outrider.kernels.gemm.fp8_weights import MIN_BLOCK, Fp8Matrix
from outrider.kernels.gemm.matrix import Matrix, dequantize
from outrider.workers.weights.tensor_names import MULTIMODAL_PREFIXES

ALL = slice(None)
NEVER_READ = (
    "rotary_emb.inv_freq",  # older checkpoints store this computed table
    # Activations' scales are computed as they run, and only an FP8 KV cache reads the others.
    ".input_scale",
    ".input_global_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
)


class Weights(ABC):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.num_bytes = 0
        self.names = frozenset[str]()
        self.keeps_quantized = (
            device.type == "cuda"
        )  # a CPU would dequantize them again in every matmul
        self.skipped: tuple[str, ...] = MULTIMODAL_PREFIXES

    def read(
        self, name: str, shape: tuple[int, ...], *part: slice, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Reads the slice `part` of the tensor `name`. The whole tensor must have `shape`."""
        tensor = self._fetch(name, shape, part or (ALL,) * bool(shape))
        if dtype is None:
            require_unquantized(name, tensor)
        # Always a copy: a view of the file would change, or fault, when the file does.
        tensor = tensor.to(self.device, dtype or self.dtype, copy=True).contiguous()
        self.num_bytes += tensor.nbytes
        return tensor

    def read_matrix(
        self,
        layer: str,
        shape: tuple[int, int],
        rows: slice,
        columns: slice,
        fp8: Fp8Config | None,
        four_bit: FourBitConfig | None,
    ) -> Matrix:
        """Reads a shard of a linear layer's weights. It stays quantized if the kernels take it."""
        if four_bit and not fp8:  # a mixed checkpoint's config may not mention its FP8 layers
            fp8 = Fp8Config() if self.storage_of(layer) == "fp8" else None
        matrix: Matrix | None
        if codes := self._fetch_4_bit(layer, shape, rows, four_bit):
            matrix = codes.pack(columns) if self.keeps_quantized else None
            matrix = matrix or codes.dequantize()[:, columns].to(self.dtype).contiguous()
        elif whole_rows := fp8 and self._fetch_fp8(layer, shape, rows, fp8):
            part = whole_rows.columns(columns, self.device)
            has_kernels = self.device.type != "cuda" or supports_fp8(self.device)
            fits_kernels = has_kernels and (part.block or MIN_BLOCK) >= MIN_BLOCK
            matrix = part if self.keeps_quantized and fits_kernels else dequantize(part, self.dtype)
        else:
            return self.read(f"{layer}.weight", shape, rows, columns)
        self.num_bytes += matrix.nbytes
        return matrix

    def read_scale(self, name: str) -> float:
        """A tensor of scales as one number: its largest, if each head has its own."""
        scale = self._fetch(name, self._shape(name), ()).max().item()
        if not 0 < scale < math.inf:
            raise ConfigError(f"the tensor {name} is {scale}, but a scale must be positive")
        return scale

    def skip(self, prefix: str) -> None:
        """Exempts the tensors under `prefix` from `check_all_read`."""
        self.skipped += (prefix,)

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def scale_name(self, layer: str) -> str | None:
        """The name of a linear layer's FP8 scales, if it is stored with any."""
        # Despite the first name, values are multiplied by either.
        names = (f"{layer}.weight_scale_inv", f"{layer}.weight_scale")
        return next((name for name in names if name in self), None)

    def storage_of(self, layer: str) -> str:
        """How a linear layer is stored: "4-bit", "fp8" or "plain"."""
        return "fp8" if self.scale_name(layer) else "plain"

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.names)

    @abstractmethod
    def check_all_read(self, *ignored: str, prefix: str = "") -> None:
        """Fails if a tensor under `prefix` was never read, unless it ends with one of `ignored`."""

    @abstractmethod
    def _fetch(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor: ...

    @abstractmethod
    def _fetch_4_bit(
        self, layer: str, shape: tuple[int, int], rows: slice, four_bit: FourBitConfig | None
    ) -> Codes | None:
        """Reads whole rows. None if the layer is not in 4 bits."""

    def _shape(self, name: str) -> tuple[int, ...]:
        """The shape of one of `names`."""
        raise KeyError(name)

    def _fetch_fp8(
        self, layer: str, shape: tuple[int, int], rows: slice, fp8: Fp8Config
    ) -> Fp8Matrix | None:
        """Reads whole rows, so that no scale depends on sharding. None if the layer is not FP8."""
        name, block = f"{layer}.weight", fp8.block and fp8.block[1]
        matrix = require_unquantized(name, self._fetch(name, shape, (rows,)))
        return Fp8Matrix.round(matrix.to(self.device), block)


def require_unquantized(name: str, tensor: Tensor) -> Tensor:
    if not (tensor.is_floating_point() and tensor.itemsize > 1):
        raise ConfigError(
            f"the tensor {name} is {tensor.dtype}, but only a linear layer may be quantized: "
            "in FP8 or 4 bits, with its scales, and with a quantization_config that says so"
        )
    return tensor
