"""4-bit copies of a checkpoint, packed and unpacked by each format's own library.

Each packer takes a weight, and returns a layer's tensors and the weight that they stand for.
"""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests.support import tiny

GROUP = 16


def _compressed(preset, format_name, weight):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.type == "int":
        scheme.weights.group_size = GROUP
    groups = weight.unflatten(1, (-1, scheme.weights.group_size))
    state = {"weight": weight}
    if preset.startswith("NVFP4"):
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    bounds = (groups.amin(2), groups.amax(2))
    scale, zero = calculate_qparams(*bounds, scheme.weights, state.get("weight_global_scale"))
    compressor = BaseCompressor.get_value_from_registry(format_name)
    packed = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, scheme)
    return packed, compressor.decompress(packed, scheme)["weight"]


def _modelopt(weight):
    fp4 = pytest.importorskip("modelopt.torch.quantization.qtensor").NVFP4QTensor
    codes, scale, second = fp4.quantize(weight, GROUP)
    tensors = {"weight": codes._quantized_data, "weight_scale": scale, "weight_scale_2": second}
    options = {"scale": scale, "double_scale": second, "block_sizes": {-1: GROUP}}
    return tensors | {"input_scale": torch.tensor(1.0)}, codes.dequantize(torch.float32, **options)


def _on_a_grid(weight):
    """A linear layer whose weights are exactly (code - zero) * scale, with those two."""
    groups = weight.unflatten(1, (-1, GROUP))
    scales = ((groups.amax(2) - groups.amin(2)) / 15).half().float()
    zeros = (-groups.amin(2) / scales).round().clamp(1, 15)
    codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15)
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = ((codes - zeros[..., None]) * scales[..., None]).flatten(1)
    return linear, scales, zeros


def _awq(weight):
    gemm = pytest.importorskip("auto_round.export.export_to_awq.utils").WQLinear_GEMM
    linear, scales, zeros = _on_a_grid(weight)
    columns = {"scales": scales.T.contiguous(), "zeros": zeros.T.contiguous()}
    return gemm.from_linear(linear, 4, GROUP, **columns).state_dict(), linear.weight.data


def _gptq(module, weight):
    packer = pytest.importorskip(f"auto_round_extension.torch.{module}").QuantLinear
    linear, scales, zeros = _on_a_grid(weight)
    layer = packer(4, GROUP, *weight.shape[::-1], False)
    layer.device = "cpu"
    layer.pack(linear, scales, zeros)
    return layer.state_dict(), linear.weight.data


def _compressed_format(preset, kind, format_name):
    groups = {"0": {"weights": {"type": kind, "num_bits": 4}}}
    fields = {"quant_method": "compressed-tensors", "format": format_name, "config_groups": groups}
    return fields, partial(_compressed, preset, format_name)


FORMATS = {
    "int4": _compressed_format("W4A16", "int", "pack-quantized"),
    "int4 with zeros": _compressed_format("W4A16_ASYM", "int", "pack-quantized"),
    "nvfp4": _compressed_format("NVFP4A16", "float", "nvfp4-pack-quantized"),
    "mxfp4": _compressed_format("MXFP4A16", "float", "mxfp4-pack-quantized"),
    "modelopt": ({"quant_algo": "NVFP4"}, _modelopt),
    "awq": ({"quant_method": "awq", "bits": 4, "version": "gemm"}, _awq),
    "gptq": ({"quant_method": "gptq", "bits": 4}, partial(_gptq, "qlinear_torch_zp")),
    "gptq v2": (
        {"quant_method": "gptq", "checkpoint_format": "gptq_v2"},
        partial(_gptq, "qlinear_torch"),
    ),
}


def save_copies(source, folder, format_name, words=("_proj",)):
    """The checkpoint with the layers that have one of `words` packed, and one dequantized."""
    fields, pack = FORMATS[format_name]
    packed, widened = {}, {}
    for name, weight in load_file(source / "model.safetensors").items():
        if weight.ndim == 2 and any(word in name for word in words):
            tensors, dequantized = pack(weight.float())
            layer, widened[name] = name.removesuffix(".weight"), dequantized.float().contiguous()
            packed |= {name: None} | {f"{layer}.{k}": x.contiguous() for k, x in tensors.items()}
    return (
        tiny.edited_copy(source, folder / "packed", packed, quantization_config=fields),
        tiny.edited_copy(source, folder / "widened", widened),
    )
