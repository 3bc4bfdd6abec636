"""MiniMax-M2: MoE in every layer, partial RoPE, and a QK norm over all heads together."""

from typing import Any

from outrider.configs.models.families.common import require, rotary_dim
from outrider.configs.models.moe_mla import MoEConfig


def minimax_m2(config: Any) -> dict[str, Any]:
    require(config, scoring_func="sigmoid", use_routing_bias=True, shared_intermediate_size=0)
    require(config, use_qk_norm=True, qk_norm_type="per_layer")
    if 0 in (getattr(config, "attn_type_list", None) or ()):
        raise ValueError("lightning attention (0 in attn_type_list) is not supported")
    moe = MoEConfig(
        layers=tuple(range(config.num_hidden_layers)),
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        is_biased_sigmoid=True,
        renormalize=True,
    )
    # Its config names MTP layers, but no checkpoint has them.
    return {
        "moe": moe,
        "intermediate_size": moe.active_intermediate_size,  # for a new draft head's MLP
        # Older versions of transformers do not convert the checkpoints' `rotary_dim`.
        "partial_rotary_dim": getattr(config, "rotary_dim", None) or rotary_dim(config),
    }
