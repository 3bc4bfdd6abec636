"""Bailing-MoE V2 (Ling and Ring 2.0), which transformers lacks. It computes what GLM-4.5 does."""

from typing import Any

from outrider.configs.models.families.common import require
from outrider.configs.models.families.glm import glm4_moe

_GLM_NAMES = {
    "num_experts": "n_routed_experts",
    "num_shared_experts": "n_shared_experts",
    "use_qkv_bias": "attention_bias",
    "score_function": "scoring_func",
}
# Those of its own config class, where GLM's differ.
_DEFAULTS = {"use_qk_norm": True, "partial_rotary_factor": 1.0, "rms_norm_eps": 1e-6}


def as_glm4_moe(raw: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    fields = {_GLM_NAMES.get(name, name): value for name, value in raw.items()}
    return "glm4_moe", _DEFAULTS | {"num_nextn_predict_layers": 0} | fields


def bailing_moe(config: Any) -> dict[str, Any]:
    require(config, moe_router_enable_expert_bias=True, norm_head=False, norm_topk_prob=True)
    require(config, moe_shared_expert_intermediate_size=config.moe_intermediate_size)
    return glm4_moe(config) | {"output_bias": bool(getattr(config, "use_bias", False))}
