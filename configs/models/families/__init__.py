"""The model families. Each is a function from transformers' config to `ModelConfig` fields.

It raises a ValueError for an option that the layers do not implement.
"""

from collections.abc import Callable
from typing import Any

from outrider.configs.models.families import (
    apertus,
    bailing,
    deepseek,
    gemma,
    glm,
    gpt_oss,
    llama,
    minimax,
    nemotron,
    qwen,
    qwen_next,
)

# By transformers' `model_type`.
FAMILIES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "apertus": apertus.apertus,
    "bailing_moe": bailing.bailing_moe,
    "deepseek_v2": deepseek.v2,
    "deepseek_v3": deepseek.v3,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma.gemma4,
    "glm4_moe": glm.glm4_moe,
    "glm4_moe_lite": glm.glm4_moe_lite,
    "gpt_oss": gpt_oss.gpt_oss,
    "llama": llama.llama,
    "minimax_m2": minimax.minimax_m2,
    "mistral": llama.mistral,
    "nemotron_h": nemotron.nemotron_h,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_5_moe_text": qwen_next.qwen3_5_moe,
    "qwen3_5_text": qwen_next.qwen3_5,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": qwen_next.qwen3_next,
}
# For a family that transformers lacks: a `model_type` that it has, and the fields in its terms.
STAND_INS = {"bailing_moe": bailing.as_glm4_moe}
ARCHITECTURES = {
    "ApertusForCausalLM": "apertus",
    "BailingMoeV2ForCausalLM": "bailing_moe",
    "DeepseekV2ForCausalLM": "deepseek_v2",
    "DeepseekV3ForCausalLM": "deepseek_v3",
    "Gemma3ForCausalLM": "gemma3_text",
    "Gemma3ForConditionalGeneration": "gemma3_text",
    "Gemma4ForCausalLM": "gemma4_text",
    "Gemma4ForConditionalGeneration": "gemma4_text",
    "Glm4MoeForCausalLM": "glm4_moe",
    "Glm4MoeLiteForCausalLM": "glm4_moe_lite",
    "GptOssForCausalLM": "gpt_oss",
    "KimiK25ForConditionalGeneration": "deepseek_v3",
    "Kimi_K25ForConditionalGeneration": "deepseek_v3",  # as transformers writes it
    "LlamaForCausalLM": "llama",
    "MiniMaxM2ForCausalLM": "minimax_m2",
    "MistralForCausalLM": "mistral",
    "NemotronHForCausalLM": "nemotron_h",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "Qwen3NextForCausalLM": "qwen3_next",
    "Qwen3_5ForCausalLM": "qwen3_5_text",
    "Qwen3_5ForConditionalGeneration": "qwen3_5_text",
    "Qwen3_5MoeForCausalLM": "qwen3_5_moe_text",
    "Qwen3_5MoeForConditionalGeneration": "qwen3_5_moe_text",
}
