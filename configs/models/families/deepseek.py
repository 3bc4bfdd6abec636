"""DeepSeek-V2 and V3: MLA, and MoE with routed and shared experts."""

import math
from typing import Any

from outrider.configs.models.families.common import require
from outrider.configs.models.moe_mla import MLAConfig, MoEConfig


def v2(config: Any) -> dict[str, Any]:
    require(config, scoring_func="softmax", norm_topk_prob=False, mlp_bias=False)
    is_grouped = config.topk_method == "group_limited_greedy"
    if not is_grouped:
        require(config, topk_method="greedy")
    moe = _moe(config, is_grouped, is_biased_sigmoid=False)
    return _mla(config, is_interleaved=True) | {"moe": moe}


def v3(config: Any) -> dict[str, Any]:
    return _mla(config, bool(config.rope_interleave)) | v3_moe_and_mtp(config)


def v3_moe_and_mtp(config: Any) -> dict[str, Any]:
    require(config, scoring_func="sigmoid", topk_method="noaux_tc")
    return {
        "moe": _moe(config, is_grouped=True, is_biased_sigmoid=True),
        "num_mtp_layers": getattr(config, "num_nextn_predict_layers", 0) or 0,
    }


def _moe(config: Any, is_grouped: bool, is_biased_sigmoid: bool) -> MoEConfig:
    require(config, moe_layer_freq=1)
    num_dense = getattr(config, "first_k_dense_replace", None) or 0
    return MoEConfig(
        layers=tuple(range(num_dense, config.num_hidden_layers)),
        num_experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok or 0,
        intermediate_size=config.moe_intermediate_size,
        shared_intermediate_size=config.moe_intermediate_size * config.n_shared_experts,
        is_biased_sigmoid=is_biased_sigmoid,
        num_groups=(is_grouped and config.n_group) or 1,
        topk_groups=(is_grouped and config.topk_group) or 1,
        renormalize=bool(config.norm_topk_prob),
        routed_scaling_factor=float(config.routed_scaling_factor),
    )


def _mla(config: Any, is_interleaved: bool) -> dict[str, Any]:
    require(config, attention_bias=False)
    rope, head_dim = config.rope_parameters, config.qk_nope_head_dim + config.qk_rope_head_dim
    # YaRN's mscale applies to the whole attention score here, not only to its rotated part.
    log_factor = math.log(max(rope.get("factor") or 1, 1))
    mscale = 1 + 0.1 * (rope.get("mscale_all_dim") or 0) * log_factor
    mla = MLAConfig(
        kv_lora_rank=config.kv_lora_rank,
        q_lora_rank=config.q_lora_rank,
        v_head_dim=config.v_head_dim,
        is_interleaved=is_interleaved,
    )
    return {
        "mla": mla,
        "num_kv_heads": 1,
        "head_dim": head_dim,
        "partial_rotary_dim": config.qk_rope_head_dim,
        "attention_scale": mscale**2 / math.sqrt(head_dim),
    }
