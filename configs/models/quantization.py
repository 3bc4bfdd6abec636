"""Reads a checkpoint's `quantization_config`, to refuse an unsupported one before the download.

Which layers are quantized, and how, is read from the tensors: real ignore lists are unreliable.
Any activation scheme is ignored, since activations' scales are computed as they run.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from outrider.configs.checkpoint.hub import read_json


@dataclass(frozen=True)
class Fp8Config:
    block: tuple[int, int] | None = None  # (rows, columns) per scale; None for a scale per row
    quantize_on_load: bool = False  # the checkpoint is unquantized, and is quantized on load


Encoding = Literal["int4", "mxfp4", "nvfp4"]


@dataclass(frozen=True)
class FourBitConfig:
    """For random weights and for estimates. Real weights have the formats of their tensors."""

    encoding: Encoding
    layers: str = ""  # a part of the name of each layer that is in 4 bits

    @property
    def group_size(self) -> int:
        return {"int4": 128, "mxfp4": 32, "nvfp4": 16}[self.encoding]

    def applies_to(self, layer: str) -> bool:
        return layer.startswith("layers.") and self.layers in layer


class Quantization(NamedTuple):
    """A checkpoint may mix the two."""

    fp8: Fp8Config | None = None
    four_bit: FourBitConfig | None = None


_MODELOPT_FP8 = {"FP8", "FP8_PER_CHANNEL_PER_TOKEN"}
_MODELOPT_FP4 = {"NVFP4", "W4A16_NVFP4"}
_COMPRESSED_FORMATS = {
    "int4": ("pack-quantized",),
    "float4": ("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
}


def quantization_fields(raw: dict[str, Any], folder: Path) -> Any:
    """A config's `quantization_config`, or its equivalent in the file that ModelOpt writes."""
    fields, path = raw.get("quantization_config"), folder / "hf_quant_config.json"
    if fields or not path.exists():
        return fields
    modelopt = read_json(path)
    return modelopt.get("quantization", modelopt)


def parse_quantization(fields: dict[str, Any] | None) -> Quantization:
    if not fields:
        return Quantization()
    match method := fields.get("quant_method") or ("modelopt" if "quant_algo" in fields else None):
        case "modelopt":
            return _modelopt(fields)
        case "fp8" | "fbgemm_fp8":
            has_nvfp4 = fields.get("moe_quant_algo") in _MODELOPT_FP4
            experts = FourBitConfig("nvfp4", ".experts.") if has_nvfp4 else None
            return Quantization(_fp8_config(fields.get("weight_block_size")), experts)
        case "mxfp4":  # gpt-oss's
            return Quantization(four_bit=FourBitConfig("mxfp4", ".experts."))
        case "compressed-tensors":
            return _compressed_tensors(fields)
        case "awq":
            _require(method, fields, bits=(4,), version=("gemm", "GEMM"), zero_point=(True,))
            _require(method, fields, format=("gemm",))
        case "gptq":
            # `dynamic` has settings for some layers. Mostly it only lists the unquantized ones.
            for own in (fields, *(fields.get("dynamic") or {}).values()):
                _require(method, own or {}, bits=(4,), desc_act=(False,))
            formats = dict.fromkeys(("checkpoint_format", "format"), ("gptq", "gptq_v2"))
            _require(method, fields, is_marlin_format=(False,), **formats)
        case _:
            raise _unsupported(method or "unnamed")
    return Quantization(four_bit=FourBitConfig("int4"))


def _modelopt(fields: dict[str, Any]) -> Quantization:
    algorithms = {fields.get("quant_algo")} - {None}  # which means that only the KV cache was
    if algorithms == {"MIXED_PRECISION"}:
        layers = (fields.get("quantized_layers") or {}).values()
        algorithms = {layer.get("quant_algo") for layer in layers} or _MODELOPT_FP4 | _MODELOPT_FP8
    if unknown := algorithms - _MODELOPT_FP8 - _MODELOPT_FP4:
        raise _unsupported(f"modelopt {min(map(str, unknown))}")
    fp8 = Fp8Config() if algorithms & _MODELOPT_FP8 else None
    four_bit = FourBitConfig("nvfp4", ".mlp." if fp8 else "")
    return Quantization(fp8, four_bit if algorithms & _MODELOPT_FP4 else None)


def _compressed_tensors(fields: dict[str, Any]) -> Quantization:
    found = Quantization()
    _require("compressed-tensors", fields, transform_config=({},))
    _require("compressed-tensors sparsity", fields.get("sparsity_config") or {}, format=("dense",))
    for group in (fields.get("config_groups") or {}).values():
        scheme = group.get("weights") or {}
        kind = f"{scheme.get('type')}{scheme.get('num_bits')}"
        name = f"compressed-tensors {kind}"
        if kind == "float8" and not scheme.get("group_size"):
            found = found._replace(fp8=found.fp8 or _fp8_config(scheme.get("block_structure")))
        elif kind in _COMPRESSED_FORMATS:
            stored = {"format": group.get("format") or fields.get("format")}
            _require(name, stored, format=_COMPRESSED_FORMATS[kind])
            _require(name, scheme, actorder=(False, "weight", "static"))
            is_mx = str(stored["format"]).startswith("mxfp4")
            encoding: Encoding = "int4" if kind == "int4" else "mxfp4" if is_mx else "nvfp4"
            found = found._replace(four_bit=FourBitConfig(encoding))
        else:
            raise _unsupported(name)
    return found


def _require(method: str, fields: dict[str, Any], **supported: tuple[object, ...]) -> None:
    for name, values in supported.items():
        if fields.get(name) not in (None, *values):
            raise _unsupported(f"{method} with {name} {str(fields[name])[:40]}")


def _unsupported(what: str) -> ValueError:
    return ValueError(
        f"it is quantized ({what}), which is not supported; FP8, NVFP4, MXFP4 and int4 are"
    )


def _fp8_config(block: list[int] | None) -> Fp8Config:
    return Fp8Config(None if block is None else (block[0], block[1]))
