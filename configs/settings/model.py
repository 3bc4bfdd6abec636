"""The settings that say which model is loaded, and how."""

from typing import Any, Literal

from pydantic import ConfigDict, Field, field_validator

from outrider.configs.flag_values import JsonObject
from outrider.configs.settings.base import FlagGroup

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DTYPE_ALIASES = {"half": "float16", "float": "float32", "bf16": "bfloat16"}


def _resolve_dtype_alias(name: Any) -> Any:
    return _DTYPE_ALIASES.get(name, name) if isinstance(name, str) else name


class ModelSettings(FlagGroup):
    model_config = ConfigDict(title="model")

    model_path: str = Field(
        DEFAULT_MODEL, min_length=1, description="the model's folder or Hugging Face repository"
    )
    revision: str | None = Field(None, description="branch, tag or commit of the repository")
    download_dir: str | None = Field(None, description="cache folder for Hugging Face downloads")
    trust_remote_code: bool = Field(False, description="allow a tokenizer's custom code to run")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto", description="data type of weights and KV cache"
    )
    device: Literal["auto", "cuda", "cpu"] = Field("auto", description="auto prefers a GPU")
    quantization: Literal["fp8"] | None = Field(
        None, description="quantize the weights on load; an FP8 checkpoint needs no flag"
    )

    _resolve_dtype = field_validator("dtype", mode="before")(_resolve_dtype_alias)


class LoadSettings(FlagGroup):
    """Those that training does not take."""

    model_config = ConfigDict(title="model")

    load_format: Literal["auto", "safetensors", "dummy"] = Field(
        "auto", description="dummy uses random weights, for benchmarks"
    )
    kv_cache_dtype: Literal["auto", "bfloat16", "float16", "float32", "fp8", "fp8_e4m3"] = Field(
        "auto", description="fp8 halves the KV cache's memory; any other type must be --dtype"
    )
    hf_overrides: JsonObject = Field(
        default_factory=dict, description="fields that replace those of the model's config.json"
    )
    tokenizer_path: str | None = Field(
        None, min_length=1, description="tokenizer's folder or repository (default: the model's)"
    )
    tokenizer_revision: str | None = Field(
        None, description="branch, tag or commit of its repository"
    )

    _resolve_kv_dtype = field_validator("kv_cache_dtype", mode="before")(_resolve_dtype_alias)

    @property
    def has_fp8_kv(self) -> bool:
        return self.kv_cache_dtype.startswith("fp8")
