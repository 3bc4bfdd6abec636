"""The types of a checkpoint's config fields, checked before anything computes with them."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from .errors import ConfigError, explain
from .hub import read_json

Count = Annotated[int, Field(gt=0)]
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
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None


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


class _Config(_Eagle):
    """A field may be absent, so the defaults here are never used."""

    architectures: list[str] | None = None
    model_type: str = ""
    vocab_size: Count = 1
    hidden_size: Count = 1
    intermediate_size: Count = 1
    num_hidden_layers: Count = 1
    num_attention_heads: Count = 1
    num_key_value_heads: Count | None = None
    head_dim: Annotated[Count, Field(multiple_of=2)] | None = None
    max_position_embeddings: Count = 1
    sliding_window: Count | None = None
    layer_types: list[str] | None = None
    rms_norm_eps: Positive = 1
    rope_theta: Positive = 1
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None
    eos_token_id: TokenIds | None = None
    quantization_config: dict[str, Any] | None = None

    draft_vocab_size: Count | None = None
    target_hidden_size: Count | None = None
    target_layer_ids: list[int] | None = None
    eagle_config: _Eagle | None = None
    speculators_model_type: str | None = None
    speculators_config: _Speculators | None = None
    transformer_layer_config: "_Config | None" = None


def read_fields(path: Path) -> dict[str, Any]:
    raw = read_json(path)
    try:
        _Config.model_validate(raw)
    except ValidationError as error:
        raise ConfigError(f"{path} is not valid: {explain(error)}") from None
    return raw
