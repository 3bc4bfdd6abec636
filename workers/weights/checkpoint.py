"""Weights under a checkpoint's names: in its files, or in tensors that a trainer sent."""

import math
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from outrider.configs.checkpoint.hub import read_json
from outrider.configs.checkpoint.weight_files import weight_files
from outrider.configs.errors import ConfigError
from outrider.configs.models.model_config import text_fields
from outrider.configs.models.quantization import FourBitConfig, Fp8Config
from outrider.kernels.gemm.four_bit_weights import Codes
from outrider.kernels.gemm.fp8_weights import E4M3, Fp8Matrix
from outrider.workers.weights.four_bit import FourBitLayer, merge_4_bit_layers
from outrider.workers.weights.source import NEVER_READ, Weights
from outrider.workers.weights.stacked_experts import shape_of, unstack_experts
from outrider.workers.weights.tensor_names import common_name


class NamedTensors(Weights):
    """Layers ask for these by their common names, which have no prefix such as `model.`."""

    def __init__(
        self,
        stored: dict[str, Any],  # tensors, or slices of safetensors files
        fields: dict[str, Any],  # of the model's config.json
        origin: str,  # for errors
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(device, dtype)
        self._origin, is_gpt_oss = origin, fields.get("model_type") == "gpt_oss"
        self._tensors: dict[str, Any] = {}
        for stored_name, tensor in stored.items():
            self._tensors |= unstack_experts(common_name(stored_name), tensor, is_gpt_oss)
        merge_4_bit_layers(self._tensors, fields.get("quantization_config") or {}, device)
        self._codes_of = lru_cache(1)(FourBitLayer.codes)  # some layers are read a head at a time
        self.names = frozenset(self._tensors)
        self._unread = set(self._tensors)

    def check_all_read(self, *ignored: str, prefix: str = "") -> None:
        self._codes_of.cache_clear()  # loading is over
        own = (n for n in self._unread if n.startswith(prefix) and not n.startswith(self.skipped))
        if unused := sorted(name for name in own if not name.endswith(ignored + NEVER_READ)):
            raise ConfigError(
                f"{self._origin} holds tensors that its config.json has no use for: "
                + ", ".join(unused[:4])
            )

    def storage_of(self, layer: str) -> str:
        is_4_bit = isinstance(self._tensors.get(f"{layer}.weight"), FourBitLayer)
        return "4-bit" if is_4_bit else super().storage_of(layer)

    def _find(self, name: str, shape: tuple[int, ...]) -> Any:
        if name not in self._tensors:
            raise ConfigError(f"{self._origin} lacks the tensor {name}")
        if (found := self._shape(name)) != shape:
            raise ConfigError(
                f"the tensor {name} in {self._origin} has shape {list(found)}, "
                f"and should have {list(shape)}"
            )
        self._unread.discard(name)
        return self._tensors[name]

    def _fetch(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        return self._find(name, shape)[part or ...]

    def _fetch_4_bit(
        self, layer: str, shape: tuple[int, int], rows: slice, four_bit: FourBitConfig | None
    ) -> Codes | None:
        if self.storage_of(layer) != "4-bit":
            return None
        return self._codes_of(self._find(f"{layer}.weight", shape)).rows(rows)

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


class Checkpoint(NamedTensors):
    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        stored = open_stored_tensors(folder)
        fields = text_fields(read_json(folder / "config.json"))
        super().__init__(stored, fields, str(folder), device, dtype)


def open_stored_tensors(folder: Path) -> dict[str, Any]:
    """Those of all of a checkpoint's files, under the names that they are stored with."""
    return {name: x for path in weight_files(folder) for name, x in open_tensors(path).items()}


def open_tensors(path: Path) -> dict[str, Any]:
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
