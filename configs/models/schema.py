"""The schema of config.json, so that a field of the wrong type is reported by name."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from outrider.configs.checkpoint.hub import read_json
from outrider.configs.errors import ConfigError, explain
from outrider.configs.models.overrides import apply_overrides

Schema = TypeVar("Schema", bound=BaseModel)
Count = Annotated[int, Field(gt=0)]
Index = Annotated[int, Field(ge=0)]
Even = Annotated[Count, Field(multiple_of=2)]
Block = Annotated[list[Count], Field(min_length=2, max_length=2)]
Positive = Annotated[float, Field(gt=0)]
TokenIds = Annotated[
    list[Annotated[int, Field(ge=0, lt=2**31)]],
    BeforeValidator(lambda ids: ids if isinstance(ids, list) else [ids]),
]


class _Fields(BaseModel):
    model_config = ConfigDict(strict=True)


class _Rope(_Fields):
    rope_theta: Positive = 1
    factor: Positive | None = None
    low_freq_factor: Positive = 1
    high_freq_factor: Positive = 1
    original_max_position_embeddings: Count = 1
    attention_factor: Positive | None = None
    attn_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    partial_rotary_factor: Positive | None = None
    full_attention: "_Rope | None" = None
    sliding_attention: "_Rope | None" = None


class _WeightScheme(_Fields):
    block_structure: Block | None = None


class _SchemeGroup(_Fields):
    weights: _WeightScheme | None = None


class _LayerScheme(_Fields):
    quant_algo: str | None = None


class _Quantization(_Fields):
    quantized_layers: dict[str, _LayerScheme] | None = None
    moe_quant_algo: str | None = None
    quant_method: str | None = None
    quant_algo: str | None = None
    weight_block_size: Block | None = None
    config_groups: dict[str, _SchemeGroup] | None = None


class _MoE(_Fields):
    num_experts: Count | None = None
    num_local_experts: Count | None = None
    n_routed_experts: Count | None = None
    n_shared_experts: Index | None = None
    num_experts_per_tok: Count | None = None
    moe_intermediate_size: Count | None = None
    n_group: Count | None = None
    topk_group: Count | None = None
    routed_scaling_factor: Positive | None = None
    first_k_dense_replace: Index | None = None
    decoder_sparse_step: Count = 1


class _Hybrid(_Fields):
    """Other families have some of these too, unused and with values such as 0."""

    shared_expert_intermediate_size: Count = 1
    moe_shared_expert_intermediate_size: Count = 1
    moe_latent_size: Count | None = None
    mtp_num_hidden_layers: Index | None = None
    linear_num_value_heads: Count = 1
    linear_num_key_heads: Count = 1
    linear_key_head_dim: Count = 1
    linear_value_head_dim: Count = 1
    linear_conv_kernel_dim: Count = 1
    mamba_num_heads: Count = 1
    mamba_head_dim: Count = 1
    n_groups: Count = 1
    ssm_state_size: Count = 1
    conv_kernel: Count = 1
    layer_norm_epsilon: Positive = 1
    time_step_limit: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None


class _MLA(_Fields):
    kv_lora_rank: Count | None = None
    q_lora_rank: Count | None = None
    qk_nope_head_dim: Count = 1
    qk_rope_head_dim: Even = 2
    v_head_dim: Count = 1


class _Eagle(_Fields):
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    use_aux_hidden_state: bool | None = None
    norm_before_residual: bool | None = None
    norm_before_fc: bool | None = None
    fc_norm: bool | None = None
    use_aux_norm: bool | None = None
    norm_output: bool | None = None


class _Verifier(_Fields):
    name_or_path: str | None = None


class _Speculators(_Fields):
    verifier: _Verifier | None = None


class _MiniMax(_Fields):
    rotary_dim: Even | None = None
    attn_type_list: list[int] | None = None


class _GptOss(_Fields):
    swiglu_alpha: Positive = 1
    swiglu_limit: Positive = 1


class _Gemma(_Fields):
    final_logit_softcapping: Positive | None = None
    global_head_dim: Even = 2
    num_global_key_value_heads: Count | None = None
    num_kv_shared_layers: Index = 0
    hidden_size_per_layer_input: Index | None = None
    top_k_experts: Count | None = None


_FAMILY_FIELDS: dict[str, type[_Fields]] = {
    **dict.fromkeys(("nemotron_h", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"), _Hybrid),
    **dict.fromkeys(("gemma3_text", "gemma4_text"), _Gemma),
    "gpt_oss": _GptOss,
    "minimax_m2": _MiniMax,
}


class _Model(_MoE, _MLA):
    """Only validates. The defaults make fields optional, and their values are never used."""

    vocab_size: Count = 1
    hidden_size: Count = 1
    intermediate_size: Count = 1
    num_hidden_layers: Count = 1
    num_attention_heads: Count = 1
    num_key_value_heads: Count | None = None
    head_dim: Even | None = None
    max_position_embeddings: Count = 1
    sliding_window: Index | None = None
    layer_types: list[str] | None = None
    rms_norm_eps: Positive = 1
    rope_theta: Positive | None = None
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None
    rope_local_base_freq: Positive = 1
    partial_rotary_factor: Positive | None = None
    query_pre_attn_scalar: Positive = 1
    num_nextn_predict_layers: Index | None = None
    quantization_config: _Quantization | None = None


class _Checkpoint(_Eagle):
    """The fields that say what kind of checkpoint it is, and so which other fields are read."""

    architectures: list[str] | None = None
    model_type: str | None = None
    text_config: dict[str, Any] | None = None
    draft_vocab_size: Count | None = None
    target_hidden_size: Count | None = None
    num_centroids: Count = 1
    centroid_intermediate_top_k: Count = 1
    target_layer_ids: list[int] | None = None
    eagle_config: _Eagle | None = None
    dflash_config: dict[str, Any] | None = None
    speculators_model_type: str | None = None
    speculators_config: _Speculators | None = None
    transformer_layer_config: dict[str, Any] | None = None


class _EndTokens(_Fields):
    eos_token_id: TokenIds | None = None
    text_config: "_EndTokens | None" = None


def read_fields(path: Path, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
    """Returns a config's fields as they are. Those of its layers are not checked yet."""
    raw = apply_overrides(read_json(path), overrides or {})
    validate_fields(_Checkpoint, raw, path)
    return raw


def check_model_fields(raw: dict[str, Any], family: str, folder: Path) -> None:
    for schema in (_Model, _FAMILY_FIELDS.get(family, _Fields)):
        validate_fields(schema, raw, folder / "config.json")


def read_eos_field(path: Path, overrides: dict[str, Any] | None = None) -> list[int]:
    """A multimodal config may name them only for its text model, as Qwen3.5's does."""
    fields = validate_fields(_EndTokens, apply_overrides(read_json(path), overrides or {}), path)
    return fields.eos_token_id or (fields.text_config and fields.text_config.eos_token_id) or []


def validate_fields(schema: type[Schema], raw: dict[str, Any], path: Path) -> Schema:
    try:
        return schema.model_validate(raw)
    except ValidationError as error:
        raise ConfigError(f"{path} is not valid: {explain(error)}") from None
