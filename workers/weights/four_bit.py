"""Shows the tensors of a 4-bit linear layer as one `weight`, which is dequantized as it is read.

A layer's format is known by the tensors that it has. Every format is a code for each weight, which
stands for a number, times a scale for each group of inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from outrider.configs.checkpoint.hub import read_json
from outrider.configs.errors import ConfigError
from outrider.configs.models.model_config import text_fields
from outrider.workers.weights.stacked_experts import shape_of

_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # E2M1; the fourth bit is the sign
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of eight outputs is in its word
_INT4_ZERO = 8  # of a symmetric format
_MXFP4_BIAS = 127
_PARTS = (
    *("weight", "weight_packed", "weight_shape", "weight_zero_point", "weight_scale"),
    *("weight_scale_2", "weight_global_scale", "qweight", "qzeros", "scales", "g_idx"),
)
_MARKERS = ("weight_packed", "weight_scale_2", "qweight")

Parts = dict[str, Tensor]


@dataclass(frozen=True)
class _Dequantized:
    """Reads as a slice of a safetensors file does."""

    name: str
    parts: dict[str, Any]
    shape: tuple[int, int]
    dequantize: Callable[[Parts], Tensor]
    device: torch.device

    def get_shape(self) -> tuple[int, int]:
        return self.shape

    def __getitem__(self, part: Any) -> Tensor:
        """The whole matrix is unpacked, so a shard may begin anywhere in a word or a group."""
        parts = {name: tensor[...].to(self.device) for name, tensor in self.parts.items()}
        try:
            return self.dequantize(parts)[part]
        except torch.OutOfMemoryError:
            raise
        except (KeyError, RuntimeError, ValueError) as error:
            found = ", ".join(f"{name} {list(x.shape)}" for name, x in parts.items())
            raise ConfigError(f"{self.name} is in no 4-bit format ({error}): {found}") from None


def merge_4_bit_layers(tensors: dict[str, Any], folder: Path, device: torch.device) -> None:
    """Replaces each such layer's tensors by its `weight`."""
    zero_offset = cache(lambda: _gptq_zero_offset(folder))
    names = (name.rpartition(".") for name in tensors)
    for layer in {layer for layer, _, part in names if part in _MARKERS}:
        parts = {p: tensors.pop(f"{layer}.{p}") for p in _PARTS if f"{layer}.{p}" in tensors}
        try:
            shape, dequantize = _find_format(parts, zero_offset)
        except (KeyError, ValueError):
            raise ConfigError(f"{layer} in {folder} has only {', '.join(parts)}") from None
        tensors[f"{layer}.weight"] = _Dequantized(layer, parts, shape, dequantize, device)


def _find_format(
    parts: dict[str, Any], zero_offset: Callable[[], int]
) -> tuple[tuple[int, int], Callable[[Parts], Tensor]]:
    if "qweight" in parts:
        (height, width), (_, num_outputs) = shape_of(parts["qweight"]), shape_of(parts["scales"])
        if width == num_outputs:
            return (num_outputs, 8 * height), lambda read: _gptq(read, zero_offset())
        return (num_outputs, height), _awq
    if "weight_shape" in parts:
        num_outputs, num_inputs = parts["weight_shape"][...].tolist()
        return (num_outputs, num_inputs), _compressed_int4
    codes = parts["weight" if "weight_scale_2" in parts else "weight_packed"]
    num_outputs, num_bytes = shape_of(codes)
    return (num_outputs, 2 * num_bytes), _fp4


def _fp4(parts: Parts) -> Tensor:
    packed, scales = parts.get("weight_packed", parts.get("weight")), parts["weight_scale"].float()
    if packed is None or packed.dtype != torch.uint8:
        raise ValueError("FP4 is stored as uint8")
    if "weight_scale_2" in parts:  # ModelOpt's NVFP4
        scales = scales * parts["weight_scale_2"].float()
    elif "weight_global_scale" in parts:  # compressed-tensors' NVFP4
        scales = scales / parts["weight_global_scale"].float()
    elif parts["weight_scale"].dtype == torch.uint8:  # MXFP4
        scales = torch.exp2(scales - _MXFP4_BIAS)
    else:
        raise ValueError("its global scale is missing")
    numbers = scales.new_tensor([*_FP4_MAGNITUDES, *(-value for value in _FP4_MAGNITUDES)])
    return _scaled(numbers[_nibbles(packed).int()], scales)


def _compressed_int4(parts: Parts) -> Tensor:
    num_outputs, num_inputs = parts["weight_shape"].tolist()
    codes, stored = _nibbles(parts["weight_packed"])[:, :num_inputs], parts.get("weight_zero_point")
    zeros = _INT4_ZERO if stored is None else _nibbles(stored.T).T[:num_outputs]
    return _scaled(codes, parts["weight_scale"], zeros)


def _gptq(parts: Parts, zero_offset: int) -> Tensor:
    if "g_idx" in parts and (parts["g_idx"].diff() < 0).any():
        raise ValueError("its inputs are reordered, by desc_act")
    zeros = _nibbles(parts["qzeros"]).T + zero_offset
    return _scaled(_nibbles(parts["qweight"].T), parts["scales"].T, zeros)


def _awq(parts: Parts) -> Tensor:
    codes, zeros = (
        _nibbles(parts[name]).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).T
        for name in ("qweight", "qzeros")
    )
    return _scaled(codes, parts["scales"].T, zeros)


def _nibbles(words: Tensor) -> Tensor:
    """[rows, words] -> [rows, nibbles] uint8, the lowest first."""
    data = words.flatten().view(torch.uint8).view(len(words), -1)
    return torch.stack([data & 15, data >> 4], dim=2).flatten(1)


def _scaled(
    numbers: Tensor,  # [num_outputs, num_inputs]
    scales: Tensor,  # [num_outputs, num_groups]
    zeros: Tensor | int = 0,  # like the scales
) -> Tensor:
    groups = numbers.float().unflatten(1, (scales.shape[1], -1))
    groups -= zeros if isinstance(zeros, int) else zeros[..., None]
    return groups.mul_(scales[..., None]).flatten(1)


def _gptq_zero_offset(folder: Path) -> int:
    """The first version stores each zero point less one."""
    fields = text_fields(read_json(folder / "config.json")).get("quantization_config") or {}
    return int("gptq_v2" not in (fields.get("checkpoint_format"), fields.get("format")))
