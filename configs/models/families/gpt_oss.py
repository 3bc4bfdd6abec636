"""gpt-oss: MoE in every layer, attention sinks, and a short window in every other layer."""

from typing import Any

from outrider.configs.models.families.common import attention_biases, windows_by_layer_type
from outrider.configs.models.moe_mla import MoEConfig


def gpt_oss(config: Any) -> dict[str, Any]:
    # Older versions of transformers have these as constants.
    alpha, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7)
    moe = MoEConfig(
        layers=tuple(range(config.num_hidden_layers)),
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        renormalize=True,
        clamped_swiglu=(float(alpha), float(limit)),
    )
    return attention_biases(config) | {
        "windows": windows_by_layer_type(config),
        "moe": moe,
        "intermediate_size": moe.active_intermediate_size,  # for a new draft head's MLP
    }
