"""A decoder's dimensions, read from its config.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import ConfigError
from .fields import read_fields

# The families differ only in the switches that `ModelConfig` holds.
FAMILIES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # each layer's sliding window
    norm_eps: float
    rope: dict[str, Any]  # transformers' `rope_parameters`
    max_positions: int
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_head: bool
    dtype: str | None

    @property
    def num_layers(self) -> int:
        return len(self.windows)


def read_model_config(folder: Path) -> ModelConfig:
    raw = read_fields(folder / "config.json")
    if "draft_vocab_size" in raw:
        raise ConfigError(f"{folder} is a draft head: give it as --speculative-draft-model-path")
    architecture = (raw.get("architectures") or [raw.get("model_type")])[0]
    family = FAMILIES.get(architecture, architecture)
    if family not in FAMILIES.values():
        raise ConfigError(
            f"the architecture {architecture} is not supported; these are: {', '.join(FAMILIES)}"
        )
    return parse_model_config(raw, family, folder)


def parse_model_config(raw: dict[str, Any], family: str, folder: Path) -> ModelConfig:
    # Imported late: it takes seconds, and the router needs only the dataclass.
    from transformers import CONFIG_MAPPING

    if quantization := raw.get("quantization_config"):
        method = quantization.get("quant_method", "unnamed")
        raise ConfigError(f"{folder} is quantized ({method}), which is not supported")
    try:
        # transformers fills in defaults and rewrites the older spellings of the RoPE fields.
        config: Any = CONFIG_MAPPING[family].from_dict(raw | {"model_type": family})
    except Exception as error:
        cause = " ".join(str(error).split())
        raise ConfigError(f"{folder / 'config.json'} is not valid: {cause}") from None
    if config.hidden_act != "silu":
        raise ConfigError(f"{folder}: hidden_act {config.hidden_act!r} is not supported")
    if config.num_attention_heads % config.num_key_value_heads:
        raise ConfigError(f"{folder}: num_key_value_heads must divide num_attention_heads")

    rope = _rope(config, folder)
    max_positions = config.max_position_embeddings
    if rope["rope_type"] == "yarn":
        # Qwen's way to a longer context adds YaRN and leaves max_position_embeddings alone.
        stretched = int(rope["factor"] * rope["original_max_position_embeddings"])
        max_positions = max(max_positions, stretched)
    attention_bias = family in ("llama", "qwen3") and config.attention_bias
    return ModelConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads,
        windows=_windows(config, family),
        norm_eps=config.rms_norm_eps,
        rope=rope,
        max_positions=max_positions,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        qk_norm=family == "qwen3",
        tied_head=config.tie_word_embeddings,
        dtype=raw.get("dtype") or raw.get("torch_dtype"),
    )


def read_eos_token_ids(folder: Path) -> frozenset[int]:
    """Chat models often name their end-of-turn token only in generation_config.json."""
    token_ids: set[int] = set()
    for path in (folder / "config.json", folder / "generation_config.json"):
        named = read_fields(path).get("eos_token_id") if path.exists() else None
        if named is not None:
            token_ids.update(named if isinstance(named, list) else [named])
    return frozenset(token_ids)


def _rope(config: Any, folder: Path) -> dict[str, Any]:
    rope = dict(config.rope_parameters)
    if rope["rope_type"] not in ROPE_TYPES:
        raise ConfigError(
            f"{folder}: RoPE scaling {rope['rope_type']!r} is not supported; "
            f"these are: {', '.join(ROPE_TYPES)}"
        )
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ConfigError(f"{folder}: partial_rotary_factor is not supported")
    if rope["rope_type"] == "yarn" and rope.get("factor") is None:
        rope["factor"] = config.max_position_embeddings / rope["original_max_position_embeddings"]
    return rope


def _windows(config: Any, family: str) -> tuple[int | None, ...]:
    if family in ("qwen2", "qwen3"):
        return tuple(
            config.sliding_window if kind == "sliding_attention" else None
            for kind in config.layer_types
        )
    return (config.sliding_window if family == "mistral" else None,) * config.num_hidden_layers
