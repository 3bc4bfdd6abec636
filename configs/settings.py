"""The user's settings. Each field is a flag, a YAML key and a keyword of `Engine`."""

import os
from pathlib import Path
from typing import Any, Literal, Self

import yaml
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from outrider.configs.compat_flags import drop_compat_flags
from outrider.configs.drafter_registry import NONE, find_algorithm
from outrider.configs.errors import ConfigError, explain
from outrider.configs.server_settings import ServerSettings
from outrider.configs.text.tool_formats import REASONING_PARSERS, TOOL_FORMATS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRESETS = Path(__file__).parent / "presets"
ALIASES = {
    "model": "model_path",
    "tp": "tp_size",
    "tensor_parallel_size": "tp_size",
    "ep": "ep_size",
    "expert_parallel_size": "ep_size",
    "dp": "dp_size",
    "data_parallel_size": "dp_size",
    "mem_fraction": "mem_fraction_static",  # SGLang's own examples shorten it so
    "max_model_len": "context_length",
    "gpu_memory_utilization": "mem_fraction_static",
    "max_num_seqs": "max_running_requests",
    "enforce_eager": "disable_cuda_graph",
}
_YAML_NULL = "tag:yaml.org,2002:null"
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


class CommonSettings(BaseModel):
    """What serving and training share: the model, the parallel sizes and the nodes."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())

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

    tp_size: int = Field(1, ge=1, le=1024, description="tensor-parallel size")
    dp_size: int = Field(1, ge=1, le=1024, description="data-parallel size: the number of replicas")
    ep_size: int = Field(1, ge=1, le=1024, description="expert-parallel size")
    nnodes: int = Field(1, ge=1, le=1024, description="number of cluster nodes")
    ray_address: str | None = Field(
        None, min_length=1, description="use a running Ray cluster: HOST:PORT, or auto"
    )
    dist_init_addr: str | None = Field(
        None, description="HOST:PORT of node 0, which the other nodes connect to"
    )
    node_rank: int = Field(0, ge=0, description="index of this node, from 0")
    dist_timeout: float = Field(
        120, gt=0, le=86_400, description="seconds to wait at start-up for nodes, GPUs and ranks"
    )

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise ConfigError(explain(error, as_flags=True)) from None

    @model_validator(mode="before")
    @classmethod
    def _normalize_names_and_paths(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {
            _field_name(name): os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in values.items()
        }

    @field_validator("dtype", mode="before")
    @classmethod
    def _resolve_dtype_alias(cls, name: Any) -> Any:
        return _DTYPE_ALIASES.get(name, name) if isinstance(name, str) else name

    @property
    def is_on_a_cluster(self) -> bool:
        return bool(self.ray_address or self.dist_init_addr)

    @model_validator(mode="after")
    def _check_nodes(self) -> Self:
        if self.ray_address and (self.dist_init_addr or self.node_rank):
            raise ValueError("give either --ray-address, or --dist-init-addr and --node-rank")
        if self.node_rank >= self.nnodes:
            raise ValueError(f"--node-rank {self.node_rank} must be under --nnodes {self.nnodes}")
        if self.nnodes > 1 and not self.is_on_a_cluster:
            raise ValueError(
                f"--nnodes {self.nnodes} needs --ray-address, or --dist-init-addr and --node-rank"
            )
        return self

    @field_validator("dist_init_addr", "ray_address")
    @classmethod
    def _check_address(cls, address: str | None, field: ValidationInfo) -> str | None:
        if address is not None and (field.field_name, address) != ("ray_address", "auto"):
            split_address(address)
        return address


class EngineSettings(CommonSettings):
    """What an engine needs, with or without an HTTP server."""

    load_format: Literal["auto", "safetensors", "dummy"] = Field(
        "auto", description="dummy uses random weights, for benchmarks"
    )

    chat_template: str | None = Field(
        None, min_length=1, description="Jinja file that replaces the model's chat template"
    )
    tool_call_parser: str | None = Field(
        None, description="hermes, llama3, deepseekv3 or deepseekv31 (default: detected)"
    )
    reasoning_parser: str | None = Field(
        None, description="qwen3, deepseek-r1 or glm45: return <think> text as reasoning_content"
    )
    allow_special_tokens: bool = Field(
        False, description="read a special token's spelling in a user or tool message as the token"
    )
    sampling_defaults: Literal["model", "openai"] = Field(
        "model", description="model reads sampling defaults from generation_config.json"
    )
    log_level: Literal["debug", "info", "warning", "error", "critical"] = Field(
        "info", description="lowest level that is logged"
    )

    context_length: int | None = Field(
        None, ge=2, description="maximum tokens per request, prompt plus output"
    )
    page_size: int = Field(16, ge=1, le=2**16, description="tokens per KV cache page")
    mem_fraction_static: float = Field(
        0.88, gt=0, le=1, description="fraction of memory for weights, KV cache and buffers"
    )
    max_total_tokens: int | None = Field(None, ge=2, description="maximum tokens in the KV cache")
    swa_full_tokens_ratio: float | None = Field(
        None, gt=0, le=1, description="ratio of sliding-window to full-attention KV tokens"
    )
    max_mamba_cache_size: int | None = Field(
        None, ge=1, description="recurrent states to keep, for running requests and the cache"
    )
    mamba_full_memory_ratio: float = Field(
        0.9, gt=0, allow_inf_nan=False, description="ratio of recurrent-state memory to KV memory"
    )
    max_running_requests: int | None = Field(
        None, ge=1, le=2**13, description="maximum batch size (default: up to 256; 64 on a CPU)"
    )
    chunked_prefill_size: int | None = Field(
        None,
        le=2**20,
        description="prompt tokens per step (default: 4096 on a GPU, 512 on a CPU; -1: no limit)",
    )
    disable_radix_cache: bool = Field(False, description="turn off prefix caching")
    disable_cuda_graph: bool = Field(False, description="run without CUDA graphs")
    enable_nan_detection: bool = Field(False, description="fail a request whose logits contain NaN")
    enable_deterministic_inference: bool = Field(
        False, description="make outputs bit-identical in any batch and with any drafter"
    )

    speculative_algorithm: str | None = Field(
        None, description="EAGLE, EAGLE3, NEXTN, STANDALONE, NGRAM or NONE (default: detected)"
    )
    speculative_draft_model_path: str | None = Field(
        None, min_length=1, description="draft head or smaller model: a folder or a repository"
    )
    speculative_token_map: str | None = Field(
        None, min_length=1, description="FR-Spec's frequent-token list: a file, or REPOSITORY/FILE"
    )
    speculative_draft_rope_theta: float | None = Field(
        None, gt=1, allow_inf_nan=False, description="override the draft model's RoPE base"
    )
    speculative_ngram_merge: Literal["on", "off"] = Field(
        "on", description="add an n-gram (prompt lookup) branch to a draft model's tree"
    )
    speculative_num_steps: int | None = Field(
        None, ge=0, description="depth of the draft tree (default: self-tuning)"
    )
    speculative_eagle_topk: int | None = Field(None, ge=1, description="draft tree's top-k")
    speculative_num_draft_tokens: int | None = Field(
        None, ge=1, description="tree nodes verified per step, including the root"
    )
    speculative_draft_placement: Literal["colocated", "dedicated"] = Field(
        "colocated", description="run the draft model on the target's ranks, or on its own"
    )
    speculative_draft_tp_size: int | None = Field(
        None, ge=1, description="tensor-parallel size of a dedicated draft model (default: 1)"
    )

    enable_dp_attention: bool = Field(False, description="DP attention over --dp-size groups")
    attn_dp_size: int | None = Field(None, ge=1, description="DP attention groups per replica")
    max_replicas: int | None = Field(
        None, ge=1, le=1024, description="autoscale up to this many replicas while requests queue"
    )

    watchdog_timeout: float | None = Field(
        None, gt=0, description="step timeout in seconds (default: 60 on a GPU, 300 on a CPU)"
    )

    @property
    def shape_flags(self) -> tuple[int | None, int | None, int | None]:
        """The tree shape as given: depth, top-k and size."""
        depth, topk = self.speculative_num_steps, self.speculative_eagle_topk
        return depth, topk, self.speculative_num_draft_tokens

    @field_validator("speculative_algorithm")
    @classmethod
    def _resolve_algorithm(cls, name: str | None) -> str | None:
        if name is None or name.upper() == NONE:
            return name and NONE
        return find_algorithm(name).name

    @field_validator("tool_call_parser", "reasoning_parser")
    @classmethod
    def _check_parser(cls, name: str | None, field: ValidationInfo) -> str | None:
        known = TOOL_FORMATS if field.field_name == "tool_call_parser" else REASONING_PARSERS
        if name is not None and name not in known:
            raise ValueError(f"must be one of {', '.join(known)}")
        return name

    @field_validator("log_level", mode="before")
    @classmethod
    def _lowercase(cls, level: Any) -> Any:
        return level.lower() if isinstance(level, str) else level

    @field_validator("speculative_ngram_merge", mode="before")
    @classmethod
    def _accept_boolean(cls, value: Any) -> Any:
        return ("off", "on")[value] if isinstance(value, bool) else value

    @field_validator("chunked_prefill_size")
    @classmethod
    def _check_chunk_size(cls, size: int | None) -> int | None:
        if size is not None and size < 1 and size != -1:
            raise ValueError("must be positive, or -1 for no limit")
        return size


class Settings(ServerSettings, EngineSettings):
    """All the flags of `outrider serve`. The other commands and `Engine` accept them too."""

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        return super().parse(drop_compat_flags(values))


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and "/" not in host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError("must be HOST:PORT, as in 10.0.0.1:5000")
    return host.strip("[]"), int(port)


def read_settings_file(path: Path) -> dict[str, Any]:
    """Reads a YAML file or a preset, whose keys are flags with dashes or underscores."""
    if not os.path.exists(path):
        path = next((preset for preset in PRESETS.iterdir() if preset.stem == str(path)), path)
    try:
        # Given bytes, the parser detects UTF-16 and byte-order marks itself.
        document = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if document is None or document.tag == _YAML_NULL:
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise ConfigError(f"{path} must map flag names to values, as in `port: 30000`")

    values = {}
    for key, node in document.value:
        name = _field_name(key.value)
        if name in values:
            raise ConfigError(f"{path} sets {name.replace('_', '-')} twice")
        values[name] = _raw_value(node)
    # A null means the default. For the key that would be an open server, so it is kept and refused.
    return {name: v for name, v in values.items() if v is not None or name == "api_key"}


def _raw_value(node: yaml.Node) -> Any:
    """The value as text, like a flag's. YAML's typing would read the revision 0123 as 83."""
    if isinstance(node, yaml.SequenceNode):
        return [item.value for item in node.value]
    return None if node.tag == _YAML_NULL else node.value


def _field_name(key: object) -> str:
    name = str(key).lstrip("-").replace("-", "_")
    return ALIASES.get(name, name)
