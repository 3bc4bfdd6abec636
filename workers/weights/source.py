"""Weight sources: a checkpoint that is read shard by shard, or random weights."""

import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from outrider.configs.checkpoint.weight_files import weight_files
from outrider.configs.errors import ConfigError
from outrider.configs.models.quantization import Fp8Config
from outrider.kernels.gemm.fp8_weights import E4M3, MIN_BLOCK, Fp8Matrix, Matrix, dequantize
from outrider.workers.weights.four_bit import merge_4_bit_layers
from outrider.workers.weights.stacked_experts import shape_of, unstack_experts
from outrider.workers.weights.tensor_names import VISION_PREFIXES, common_name

ALL = slice(None)
_NEVER_READ = (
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
        self._skipped: tuple[str, ...] = VISION_PREFIXES

    def read(
        self, name: str, shape: tuple[int, ...], *part: slice, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Reads the slice `part` of the tensor `name`. The whole tensor must have `shape`."""
        tensor = self._fetch(name, shape, part or (ALL,) * bool(shape))
        if dtype is None:
            _require_unquantized(name, tensor)
        # Always a copy: a view of the file would change, or fault, when the file does.
        tensor = tensor.to(self.device, dtype or self.dtype, copy=True).contiguous()
        self.num_bytes += tensor.nbytes
        return tensor

    def read_matrix(
        self, layer: str, shape: tuple[int, int], rows: slice, columns: slice, fp8: Fp8Config | None
    ) -> Matrix:
        """Reads a shard of a linear layer's weights, which may be in FP8."""
        whole_rows = fp8 and self._fetch_fp8(layer, shape, rows, fp8)
        if not whole_rows:
            return self.read(f"{layer}.weight", shape, rows, columns)
        part = whole_rows.columns(columns, self.device)
        fits_kernels = (part.block or MIN_BLOCK) >= MIN_BLOCK
        matrix = part if self.keeps_quantized and fits_kernels else dequantize(part, self.dtype)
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
        self._skipped += (prefix,)

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def scale_name(self, layer: str) -> str | None:
        """The name of a linear layer's FP8 scales, if it is stored with any."""
        # Despite the first name, values are multiplied by either.
        names = (f"{layer}.weight_scale_inv", f"{layer}.weight_scale")
        return next((name for name in names if name in self), None)

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.names)

    @abstractmethod
    def check_all_read(self, *ignored: str, prefix: str = "") -> None:
        """Fails if a tensor under `prefix` was never read, unless it ends with one of `ignored`."""

    @abstractmethod
    def _fetch(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor: ...

    def _shape(self, name: str) -> tuple[int, ...]:
        """The shape of one of `names`."""
        raise KeyError(name)

    def _fetch_fp8(
        self, layer: str, shape: tuple[int, int], rows: slice, fp8: Fp8Config
    ) -> Fp8Matrix | None:
        """Reads whole rows, so that no scale depends on sharding. None if the layer is not FP8."""
        name, block = f"{layer}.weight", fp8.block and fp8.block[1]
        matrix = _require_unquantized(name, self._fetch(name, shape, (rows,)))
        return Fp8Matrix.round(matrix.to(self.device), block)


class RandomWeights(Weights):
    """Weights for `--load-format dummy`: as costly as real ones, and meaningless."""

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


class Checkpoint(Weights):
    """The tensors in a checkpoint's folder, named without prefixes such as `model.`."""

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._folder = folder
        self._tensors: dict[str, Any] = {}
        for path in weight_files(folder):
            for stored_name, tensor in _open(path).items():
                self._tensors |= unstack_experts(common_name(stored_name), tensor)
        merge_4_bit_layers(self._tensors, folder, device)
        self.names = frozenset(self._tensors)
        self._unread = set(self._tensors)

    def check_all_read(self, *ignored: str, prefix: str = "") -> None:
        own = (n for n in self._unread if n.startswith(prefix) and not n.startswith(self._skipped))
        if unused := sorted(name for name in own if not name.endswith(ignored + _NEVER_READ)):
            raise ConfigError(
                f"{self._folder} holds tensors that its config.json has no use for: "
                + ", ".join(unused[:4])
            )

    def _fetch(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        if name not in self._tensors:
            raise ConfigError(f"{self._folder} lacks the tensor {name}")
        if (found := self._shape(name)) != shape:
            raise ConfigError(
                f"the tensor {name} in {self._folder} has shape {list(found)}, "
                f"and should have {list(shape)}"
            )
        self._unread.discard(name)
        return self._tensors[name][part or ...]

    def _fetch_fp8(
        self, layer: str, shape: tuple[int, int], rows: slice, fp8: Fp8Config
    ) -> Fp8Matrix | None:
        if fp8.quantize_on_load:
            return super()._fetch_fp8(layer, shape, rows, fp8)
        if not (scale_name := self.scale_name(layer)):
            return None
        values = self._fetch(f"{layer}.weight", shape, (rows,))
        if values.dtype != E4M3:
            raise ConfigError(f"the tensor {layer}.weight has a scale, but is {values.dtype}")

        found, (num_rows, num_columns) = self._shape(scale_name), shape
        block: int | None
        if math.prod(found) == 1:
            block_rows, block = num_rows, None
        elif fp8.block:
            block_rows, block = fp8.block
            found = (-(-num_rows // block_rows), -(-num_columns // block))
        else:
            block_rows, block = 1, None
            found = found if found == (num_rows,) else (num_rows, 1)
        scales = self._fetch(scale_name, found, ()).float().reshape(-(-num_rows // block_rows), -1)
        return Fp8Matrix(values, scales[torch.arange(num_rows)[rows] // block_rows], block)

    def _shape(self, name: str) -> tuple[int, ...]:
        return shape_of(self._tensors[name])


def _require_unquantized(name: str, tensor: Tensor) -> Tensor:
    if not (tensor.is_floating_point() and tensor.itemsize > 1):
        raise ConfigError(
            f"the tensor {name} is {tensor.dtype}, but only a linear layer may be quantized: "
            "in FP8 or 4 bits, with its scales, and with a quantization_config that says so"
        )
    return tensor


def _open(path: Path) -> dict[str, Any]:
    """Opens a file as sliceable tensors, so that only the shards asked for are read from disk."""
    if not path.exists():
        raise ConfigError(f"the checkpoint file {path} is missing")
    try:
        if path.suffix == ".bin":
            return dict(torch.load(path, map_location="cpu", weights_only=True).items())
        file = safe_open(path, framework="pt")
    except Exception as error:  # each reader has several types of its own
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"{path} is cut off or damaged ({cause})") from None
    return {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
