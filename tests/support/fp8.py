"""FP8 copies of a tiny checkpoint in each publisher's format, made without the code under test."""

import torch
from safetensors.torch import load_file

from tests.support import tiny


def _compressed(**scheme):
    weights = {"type": "float", "num_bits": 8} | scheme
    return {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": weights}}}


# The config, the scale's name, and the rows and columns that share a scale (None for all).
FORMATS = {
    "deepseek": ({"quant_method": "fp8", "weight_block_size": [16, 32]}, "scale_inv", (16, 32)),
    "per tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, "scale", (None, None)),
    "per row": (_compressed(strategy="channel"), "scale", (1, None)),
    "compressed blocks": (_compressed(block_structure=[32, 16]), "scale", (32, 16)),
}


def save_copies(source, folder, format_name, spared=(), others=()):
    """The FP8 checkpoint, and a float32 one of the same values."""
    fields, suffix, block = FORMATS[format_name]
    quantized, widened = {}, {}
    for name, weight in load_file(source / "model.safetensors").items():
        is_linear = any(word in name for word in ("_proj", *others))
        if is_linear and weight.ndim == 2 and not any(word in name for word in spared):
            values, scales, widened[name] = _quantize(weight, block)
            quantized |= {name: values, f"{name}_{suffix}": scales}
            if block == (None, None):
                quantized[f"{name}_{suffix}"] = scales.view(())
                quantized[name.replace(".weight", ".input_scale")] = torch.tensor(1.0)
    return (
        tiny.edited_copy(source, folder / "fp8", quantized, quantization_config=fields),
        tiny.edited_copy(source, folder / "widened", widened),
    )


def _quantize(weight, block):
    height, width = (size or whole for size, whole in zip(block, weight.shape, strict=True))
    blocks = [band.split(width, dim=1) for band in weight.split(height)]
    scales = torch.tensor([[each.abs().max() / 448 for each in band] for band in blocks])
    spread = scales.kron(torch.ones(height, width))[: len(weight), : weight.shape[1]]
    values = (weight / spread).to(torch.float8_e4m3fn)
    return values, scales, values.float() * spread
