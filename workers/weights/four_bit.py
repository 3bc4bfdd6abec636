"""Reads a checkpoint's 4-bit linear layers. A layer's format is known by the tensors it has."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from outrider.configs.errors import ConfigError
from outrider.kernels.gemm.four_bit_weights import Codes
from outrider.workers.weights.stacked_experts import shape_of

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of eight outputs is in its word
_INT4_ZERO = 8  # of a symmetric format
_PARTS = (
    *("weight", "weight_packed", "weight_shape", "weight_zero_point", "weight_scale"),
    *("weight_scale_2", "weight_global_scale", "qweight", "qzeros", "scales", "g_idx"),
)
_MARKERS = ("weight_packed", "weight_scale_2", "qweight")

Parts = dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class FourBitLayer:
    """Stands for the layer's `weight`. Like a slice of a safetensors file, it reads when asked."""

    name: str
    parts: dict[str, Any]
    shape: tuple[int, int]
    unpack: Callable[[Parts], Codes]
    device: torch.device

    def get_shape(self) -> tuple[int, int]:
        return self.shape

    def __getitem__(self, part: Any) -> Tensor:
        return self.codes().dequantize()[part]

    def codes(self) -> Codes:
        """All of it, so that a shard may begin anywhere in a word or a group."""
        parts = {name: tensor[...].to(self.device) for name, tensor in self.parts.items()}
        try:
            return _checked(self.unpack(parts), self.shape)
        except torch.OutOfMemoryError:
            raise
        except (ArithmeticError, LookupError, RuntimeError, ValueError) as error:
            found = ", ".join(f"{name} {list(x.shape)}" for name, x in parts.items())
            raise ConfigError(f"{self.name} is in no 4-bit format ({error}): {found}") from None


def merge_4_bit_layers(
    tensors: dict[str, Any], quantization: dict[str, Any], device: torch.device
) -> None:
    """Replaces each such layer's tensors by its `weight`. `quantization` is from config.json."""
    names = (name.rpartition(".") for name in tensors)
    for layer in {layer for layer, _, part in names if part in _MARKERS}:
        parts = {p: tensors.pop(f"{layer}.{p}") for p in _PARTS if f"{layer}.{p}" in tensors}
        try:
            shape, unpack = _find_format(parts, quantization)
        except (KeyError, ValueError):
            raise ConfigError(f"{layer} has only the tensors {', '.join(parts)}") from None
        tensors[f"{layer}.weight"] = FourBitLayer(layer, parts, shape, unpack, device)


def _find_format(
    parts: dict[str, Any], quantization: dict[str, Any]
) -> tuple[tuple[int, int], Callable[[Parts], Codes]]:
    if "qweight" in parts:
        (height, width), (_, num_outputs) = shape_of(parts["qweight"]), shape_of(parts["scales"])
        if width == num_outputs:
            is_v2 = "gptq_v2" in map(quantization.get, ("checkpoint_format", "format"))
            return (num_outputs, 8 * height), partial(_gptq, is_v2)
        return (num_outputs, height), _awq
    if "weight_shape" in parts:
        schemes = (
            each.get("weights") or {} for each in (quantization.get("config_groups") or {}).values()
        )
        is_symmetric = {
            each.get("symmetric", True) for each in schemes if each.get("type") == "int"
        }
        if is_symmetric == {False} and "weight_zero_point" not in parts:
            raise KeyError("weight_zero_point")
        num_outputs, num_inputs = parts["weight_shape"][...].tolist()
        return (num_outputs, num_inputs), _compressed_int4
    codes = parts["weight" if "weight_scale_2" in parts else "weight_packed"]
    num_outputs, num_bytes = shape_of(codes)
    return (num_outputs, 2 * num_bytes), _fp4


def _fp4(parts: Parts) -> Codes:
    packed, scales = parts.get("weight_packed", parts.get("weight")), parts["weight_scale"]
    if packed is None or packed.dtype != torch.uint8:
        raise ValueError("FP4 is stored as uint8")
    if "weight_scale_2" in parts:  # ModelOpt's
        global_scale = parts["weight_scale_2"].float()
    elif "weight_global_scale" in parts:  # compressed-tensors'
        global_scale = 1 / parts["weight_global_scale"].float()
    elif scales.dtype == torch.uint8:
        return Codes(_nibbles(packed), scales, "mxfp4")
    else:
        raise ValueError("its global scale is missing")
    if scales.dtype != torch.float8_e4m3fn:
        raise ValueError("NVFP4's scales are stored as e4m3")
    row_scales = global_scale.reshape(-1, 1).expand(len(packed), 1)
    return Codes(_nibbles(packed), scales.view(torch.uint8), "nvfp4", row_scales=row_scales)


def _compressed_int4(parts: Parts) -> Codes:
    (num_outputs, num_inputs), scales = parts["weight_shape"].tolist(), parts["weight_scale"]
    zeros = torch.full_like(scales, _INT4_ZERO, dtype=torch.uint8)
    if (packed := parts.get("weight_zero_point")) is not None:
        if packed.dtype != torch.int32 or len(packed) != -(-num_outputs // 8):
            raise ValueError("its zero points are not packed")
        zeros = _nibbles(packed.T).T[:num_outputs]
    return Codes(_nibbles(parts["weight_packed"])[:, :num_inputs], scales, "int4", zeros)


def _gptq(is_v2: bool, parts: Parts) -> Codes:
    if "g_idx" in parts and (parts["g_idx"].diff() < 0).any():
        raise ValueError("its inputs are reordered, by desc_act")
    zeros = _nibbles(parts["qzeros"]).T + (0 if is_v2 else 1)  # version 1 stores each less one
    return Codes(_nibbles(parts["qweight"].T), parts["scales"].T, "int4", zeros)


def _awq(parts: Parts) -> Codes:
    codes, zeros = (
        _nibbles(parts[name]).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).T
        for name in ("qweight", "qzeros")
    )
    return Codes(codes, parts["scales"].T, "int4", zeros)


def _nibbles(words: Tensor) -> Tensor:
    """[rows, words] -> [rows, nibbles] uint8, the lowest first."""
    data = words.flatten().view(torch.uint8).view(len(words), -1)
    return torch.stack([data & 15, data >> 4], dim=2).flatten(1)


def _checked(found: Codes, shape: tuple[int, int]) -> Codes:
    """A kernel would read past the end of a tensor that is too small."""
    num_rows, num_groups = found.scales.shape
    has_zeros = found.zeros is None or found.zeros.shape == found.scales.shape
    if found.codes.shape != shape or num_rows != shape[0] or shape[1] % num_groups or not has_zeros:
        raise ValueError("its tensors' shapes disagree")
    return found
