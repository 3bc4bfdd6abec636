"""GLM: DeepSeek-V3's MoE and MTP. GLM-4.5 has grouped-query attention, and 4.7-Flash has MLA."""

from dataclasses import replace
from typing import Any

from outrider.configs.models.families.common import rotary_dim
from outrider.configs.models.families.deepseek import v3, v3_moe_and_mtp


def glm4_moe(config: Any) -> dict[str, Any]:
    return v3_moe_and_mtp(config) | {
        "partial_rotary_dim": rotary_dim(config),
        "qkv_bias": config.attention_bias,
        "qk_norm": config.use_qk_norm,
    }


def glm4_moe_lite(config: Any) -> dict[str, Any]:
    fields = v3(config)
    layers = tuple(n for n, kind in enumerate(config.mlp_layer_types) if kind == "sparse")
    return fields | {"moe": replace(fields["moe"], layers=layers)}
