"""Reads the decoder layers of an EAGLE or EAGLE-3 head from its config.json.

A head's config is often an edited copy of its target's, and its trainer reads only a few fields.
So only those are read here, and the tensors say whether there are biases.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from outrider.configs.models.model_config import ModelConfig, parse_model_config
from outrider.configs.models.quantization import parse_quantization, quantization_fields
from outrider.configs.models.schema import check_model_fields

_LLAMA_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "hidden_act"),
    *("max_position_embeddings", "original_max_position_embeddings", "rope_theta"),
)
_ROPE_FIELDS = ("rope_scaling", "rope_parameters")
_QWEN3_HEAD_DIM = 128


def has_specforge_architecture(raw: dict[str, Any]) -> bool:
    return "LlamaForCausalLMEagle3" in (raw.get("architectures") or [])


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def read_head_layers(raw: dict[str, Any], folder: Path, target: ModelConfig) -> ModelConfig:
    """A draft head has Llama layers, whatever its config says."""
    nested = raw.get("transformer_layer_config") or {}
    layer = nested or raw
    is_qwen3 = layer.get("model_type") == "qwen3"
    layer = without_nulls(({"head_dim": _QWEN3_HEAD_DIM} if is_qwen3 else {}) | layer)
    fields = {"num_hidden_layers": 1, "vocab_size": target.vocab_size}
    fields |= {name: layer[name] for name in _LLAMA_FIELDS if name in layer}
    windows = {name: nested.get(name) for name in ("layer_types", "sliding_window")}
    ropes = {name: layer[name] for name in _ROPE_FIELDS if name in layer}
    fields |= {name: _head_rope(rope) for name, rope in ropes.items()}
    quantization = quantization_fields(layer, folder)
    check_model_fields(fields | windows | {"quantization_config": quantization}, "llama", folder)

    model = _parse_llama(fields, folder)
    # Any other format was the target's. If it is the head's too, its tensors say so.
    with suppress(ValueError):
        model = replace(model, fp8=parse_quantization(quantization).fp8)
    kinds = dict(enumerate(windows["layer_types"] or []))
    window = windows["sliding_window"] or None
    return replace(
        model,
        # SpecForge builds a Llama layer even where the config is a Qwen3 target's.
        qk_norm=is_qwen3 and not has_specforge_architecture(raw),
        windows=tuple(
            window if kinds.get(index) == "sliding_attention" else None
            for index in range(model.num_layers)
        ),
    )


def _head_rope(rope: Any) -> Any:
    """A head rotates all of each attention head, by one position per token."""
    if isinstance(rope, dict):
        rope = rope.get("full_attention") or rope  # Gemma has one for each kind of layer
    if not isinstance(rope, dict):
        return rope  # for the schema to refuse
    rope = without_nulls(rope | {"partial_rotary_factor": None})
    if rope.get("rope_type", rope.get("type")) == "mrope":  # on text, its three positions are equal
        return without_nulls({"rope_type": "default", "rope_theta": rope.get("rope_theta")})
    return rope


def _parse_llama(fields: dict[str, Any], folder: Path) -> ModelConfig:
    """Also allows two things that transformers' Llama, or ours as a target, does not have."""
    stand_ins: dict[str, Any] = {}
    actual: dict[str, Any] = {}
    if fields.keys() >= {"head_dim", "num_attention_heads", "hidden_size"}:
        # transformers requires the heads to divide hidden_size even then, and GLM-4.5's do not.
        stand_ins["hidden_size"] = fields["num_attention_heads"]
        actual["hidden_size"] = fields["hidden_size"]
    if fields.get("hidden_act") == "gelu_pytorch_tanh":  # Gemma's
        stand_ins["hidden_act"], actual["activation"] = "silu", "gelu"
    return replace(parse_model_config(fields | stand_ins, "llama", folder), **actual)
