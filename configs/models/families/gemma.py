"""Gemma's text models: mostly sliding-window layers, with norms before and after each block."""

from typing import Any

from outrider.configs.models.families.common import attention_biases, require, windows_by_layer_type
from outrider.configs.models.gemma4 import Gemma4Config
from outrider.configs.models.moe_mla import MoEConfig


def gemma3(config: Any) -> dict[str, Any]:
    require(config, use_bidirectional_attention=False)
    scale = config.query_pre_attn_scalar**-0.5
    return _gemma(config) | {"attention_scale": scale, "zero_centered_norms": True}


def gemma4(config: Any) -> dict[str, Any]:
    require(config, use_bidirectional_attention="vision")
    fields = _gemma(config)
    windows, num_shared = fields["windows"], config.num_kv_shared_layers
    owners = windows[: len(windows) - num_shared]
    if num_shared > len(windows) or (owners and {*owners} != {*windows}):
        raise ValueError("num_kv_shared_layers must leave a layer of each type with its own KV")
    windowed, full = _heads(config, "sliding_attention"), _heads(config, "full_attention")
    own = Gemma4Config(
        full_head_dim=full[0],
        full_num_kv_heads=full[1],
        full_values_are_keys=config.attention_k_eq_v,
        num_kv_shared_layers=num_shared,
        kv_shared_intermediate_size=config.intermediate_size * (1 + config.use_double_wide_mlp),
        per_layer_embedding_size=getattr(config, "hidden_size_per_layer_input", None) or 0,
        per_layer_vocab_size=getattr(config, "vocab_size_per_layer_input", None) or 0,
    )
    return fields | {
        "head_dim": windowed[0],
        "num_kv_heads": windowed[1],
        "gemma4": own,
        "attention_scale": 1.0,
        "value_norm": True,
        "moe": _moe(config) if getattr(config, "enable_moe_block", False) else None,
    }


def _gemma(config: Any) -> dict[str, Any]:
    require(config, hidden_activation="gelu_pytorch_tanh", attn_logit_softcapping=None)
    return attention_biases(config) | {
        "windows": windows_by_layer_type(config),
        "rope": config.rope_parameters["full_attention"],
        "window_rope": config.rope_parameters.get("sliding_attention"),
        "embedding_scale": config.hidden_size**0.5,
        "logit_softcap": config.final_logit_softcapping,
        "qk_norm": True,
        "activation": "gelu",
    }


def _heads(config: Any, layer_type: str) -> tuple[int, int]:
    """The size of these layers' heads, and the number of their KV heads."""
    indices = [index for index, kind in enumerate(config.layer_types) if kind == layer_type]
    layers = (config.per_layer_config[index] for index in indices)
    if len(found := {(layer.head_dim, layer.num_key_value_heads) for layer in layers}) != 1:
        raise ValueError(f"it must have {layer_type} layers, all with the same heads")
    return found.pop()


def _moe(config: Any) -> MoEConfig:
    return MoEConfig(
        layers=tuple(range(config.num_hidden_layers)),
        num_experts=config.num_experts,
        top_k=config.top_k_experts or 0,
        intermediate_size=config.moe_intermediate_size or config.expert_intermediate_size,
        renormalize=True,
    )
