"""`ModelConfig`: a decoder's dimensions and options, read from its config.json."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from outrider.configs.errors import ConfigError
from outrider.configs.models.families import ARCHITECTURES, FAMILIES, STAND_INS
from outrider.configs.models.families.common import require
from outrider.configs.models.gemma4 import Gemma4Config
from outrider.configs.models.moe_mla import MLAConfig, MoEConfig
from outrider.configs.models.quantization import (
    FourBitConfig,
    Fp8Config,
    parse_quantization,
    quantization_fields,
)
from outrider.configs.models.recurrent import RecurrentConfig
from outrider.configs.models.schema import check_model_fields, read_fields

ROPE_TYPES = ("default", "linear", "llama3", "proportional", "yarn")
# transformers' names for the fields that a family need not give.
_LLAMA_FIELDS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "rms_norm_eps": "rms_norm_eps",
    "rope": "rope_parameters",
    "max_position_embeddings": "max_position_embeddings",
    "tie_word_embeddings": "tie_word_embeddings",
}
# A multimodal config may give these for its text model.
_OUTER_FIELDS = ("dtype", "torch_dtype", "quantization_config", "tie_word_embeddings")


@dataclass(frozen=True)
class ModelConfig:
    """One description for all model families. The defaults are Llama's."""

    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int  # of queries and keys
    windows: tuple[int | None, ...]  # each layer's sliding window; None for full attention
    rms_norm_eps: float
    rope: dict[str, Any]  # transformers' `rope_parameters`
    max_position_embeddings: int
    tie_word_embeddings: bool = False  # the LM head shares the embedding's weight
    dtype: str | None = None
    fp8: Fp8Config | None = None
    four_bit: FourBitConfig | None = None

    qkv_bias: bool = False
    output_bias: bool = False  # of o_proj
    qk_norm: bool = False
    value_norm: bool = False  # with `qk_norm`, each value head is normed too
    window_rope: dict[str, Any] | None = None  # if sliding-window layers have their own RoPE
    partial_rotary_dim: int | None = None
    attention_scale: float | None = None  # None for 1 / sqrt(head_dim)
    attention_output_gate: bool = False  # q_proj also gives a sigmoid gate for each head
    mla: MLAConfig | None = None
    recurrent: RecurrentConfig | None = None
    gemma4: Gemma4Config | None = None

    mlp_bias: bool = False
    activation: Literal["silu", "gelu", "relu2", "xielu"] = "silu"
    moe: MoEConfig | None = None
    # If given, these layers are only an MLP or a MoE, and the other layers have neither.
    mlp_only_layers: tuple[int, ...] | None = None

    embedding_scale: float | None = None
    logit_softcap: float | None = None
    zero_centered_norms: bool = False  # RMSNorm multiplies by 1 + weight
    num_mtp_layers: int = 0

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def rotary_dim(self) -> int:
        return self.partial_rotary_dim or self.head_dim

    @property
    def has_gated_mlp(self) -> bool:
        return self.activation in ("silu", "gelu")

    def of_layer(self, window: int | None) -> "ModelConfig":
        """The config with the RoPE and the heads of the layers that have this window."""
        if window:
            return replace(self, rope=self.window_rope or self.rope)
        if own := self.gemma4:
            return replace(self, head_dim=own.full_head_dim, num_kv_heads=own.full_num_kv_heads)
        return self

    def is_moe(self, layer: int) -> bool:
        return self.moe is not None and layer in self.moe.layers

    def is_recurrent(self, layer: int) -> bool:
        return self.recurrent is not None and layer in self.recurrent.layers

    def has_attention(self, layer: int) -> bool:
        return not self.is_recurrent(layer) and layer not in (self.mlp_only_layers or ())

    def has_mlp(self, layer: int) -> bool:
        return self.mlp_only_layers is None or layer in self.mlp_only_layers

    def quantized(self, quantization: str | None) -> "ModelConfig":
        """Applies `--quantization`. A checkpoint that is FP8 already is left as it is."""
        return (
            replace(self, fp8=Fp8Config(quantize_on_load=True))
            if quantization == "fp8" and not self.fp8
            else self
        )


def read_model_config(folder: Path, overrides: dict[str, Any] | None = None) -> ModelConfig:
    raw = read_fields(folder / "config.json", overrides)
    return parse_checkpoint_config(text_fields(raw), find_family(raw, folder), folder)


def find_family(raw: dict[str, Any], folder: Path) -> str:
    if any(map(raw.get, ("draft_vocab_size", "backbone_hidden_size", "dflash_config"))):
        raise ConfigError(f"{folder} is a draft head: give it as --speculative-draft-model-path")
    architecture = (raw.get("architectures") or [raw.get("model_type")])[0]
    if (family := ARCHITECTURES.get(architecture, architecture)) not in FAMILIES:
        raise ConfigError(
            f"the architecture {architecture} is not supported; "
            f"these are: {', '.join(ARCHITECTURES)}"
        )
    return family


def text_fields(raw: dict[str, Any]) -> dict[str, Any]:
    """The fields of a multimodal config's text model. Any other config is returned as it is."""
    if not (text := raw.get("text_config")):
        return raw
    fields = {name: raw[name] for name in _OUTER_FIELDS if raw.get(name) is not None} | text
    # transformers ties by the outer field, whatever it has written for the text model.
    return fields | {"tie_word_embeddings": True} if raw.get("tie_word_embeddings") else fields


def parse_checkpoint_config(raw: dict[str, Any], family: str, folder: Path) -> ModelConfig:
    """Like `parse_model_config`, but the quantization may also be named in a file of its own."""
    quantization = quantization_fields(raw, folder)
    return parse_model_config(raw | {"quantization_config": quantization}, family, folder)


def parse_model_config(raw: dict[str, Any], family: str, folder: Path) -> ModelConfig:
    # Imported late: it takes seconds, and the engine core needs only the dataclass.
    from transformers import CONFIG_MAPPING

    check_model_fields(raw, family, folder)
    try:
        # transformers fills in defaults and rewrites the older spellings of the RoPE fields.
        model_type, fields = STAND_INS[family](raw) if family in STAND_INS else (family, raw)
        config: Any = CONFIG_MAPPING[model_type].from_dict(fields | {"model_type": model_type})
    except Exception as error:
        cause = " ".join(str(error).split())
        raise ConfigError(f"{folder / 'config.json'} is not valid: {cause}") from None
    try:
        return _from_transformers(config, raw, family)
    except ValueError as error:
        raise ConfigError(f"{folder}: {error}") from None


def _from_transformers(config: Any, raw: dict[str, Any], family: str) -> ModelConfig:
    own = FAMILIES[family](config)
    llama = {
        field: getattr(config, name) for field, name in _LLAMA_FIELDS.items() if field not in own
    }
    llama |= {
        "head_dim": own.get("head_dim")
        or getattr(config, "head_dim", 0)
        or config.hidden_size // config.num_attention_heads,
        "windows": (None,) * config.num_hidden_layers,
        "dtype": raw.get("dtype") or raw.get("torch_dtype"),
        **parse_quantization(raw.get("quantization_config"))._asdict(),
    }
    model = ModelConfig(family=family, **llama | own)
    if model.activation == "silu":
        require(config, hidden_act="silu")
    if any(model.num_heads % model.of_layer(window).num_kv_heads for window in {*model.windows}):
        raise ValueError("num_key_value_heads must divide num_attention_heads")

    rope, max_position_embeddings = _checked_rope(model.rope, model), model.max_position_embeddings
    if rope["rope_type"] == "yarn":
        # Qwen extends the context by adding YaRN, and leaves max_position_embeddings unchanged.
        stretched = int(rope["factor"] * rope["original_max_position_embeddings"])
        max_position_embeddings = max(max_position_embeddings, stretched)
    window_rope = model.window_rope and _checked_rope(model.window_rope, model)
    return replace(
        model, rope=rope, window_rope=window_rope, max_position_embeddings=max_position_embeddings
    )


def _checked_rope(rope: dict[str, Any], model: ModelConfig) -> dict[str, Any]:
    if rope["rope_type"] not in ROPE_TYPES:
        raise ValueError(
            f"RoPE scaling {rope['rope_type']!r} is not supported; "
            f"these are: {', '.join(ROPE_TYPES)}"
        )
    if rope.get("rope_theta") is None:
        raise ValueError("rope_theta must be a number")
    is_partial = rope.get("partial_rotary_factor", 1) != 1 and rope["rope_type"] != "proportional"
    if is_partial and not model.partial_rotary_dim:
        raise ValueError("partial_rotary_factor is not supported")
    if rope["rope_type"] == "yarn" and rope.get("factor") is None:
        return rope | {
            "factor": model.max_position_embeddings / rope["original_max_position_embeddings"]
        }
    return dict(rope)
