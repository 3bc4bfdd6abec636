"""`EngineConfig`: the settings with every default resolved and every checkpoint located."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from math import ceil, lcm
from pathlib import Path
from typing import Any

from outrider.configs.cache_kind import RECURRENT_BLOCK, CacheKind
from outrider.configs.checkpoint import hub
from outrider.configs.checkpoint.weight_files import fetch_weights
from outrider.configs.drafter_registry import NONE
from outrider.configs.errors import ConfigError, UnsupportedError
from outrider.configs.models.model_config import ModelConfig, read_model_config
from outrider.configs.models.overrides import new_fields, without_field
from outrider.configs.models.schema import read_fields
from outrider.configs.sampling_params import read_sampling_defaults
from outrider.configs.server_settings import KEY_FIELDS
from outrider.configs.settings import EngineSettings, Settings
from outrider.configs.speculative.draft_config import named_target
from outrider.configs.speculative.resolve import Draft, find_draft
from outrider.configs.speculative.shape_selection import choose_tree_shapes
from outrider.configs.speculative.trainable import why_untrainable
from outrider.configs.speculative.tree_shape import NO_SPECULATION, TreeShapeSet
from outrider.configs.text.chat_template import read_chat_template
from outrider.configs.text.end_tokens import read_eos_token_ids
from outrider.configs.topology import Topology, choose_topology

logger = logging.getLogger(__name__)

_DEFAULT_STATE_BYTES = 10 * 2**30  # on each rank, for the states of a full batch
_MAX_DEFAULT_API_SERVERS = 8  # they all run on the head node


@dataclass(frozen=True)
class Hardware:
    """The devices of a node that runs ranks."""

    num_gpus: int
    has_cpu_bfloat16: bool
    gpu_fault: str | None = None  # why torch cannot use a GPU that is there

    def choose_device(self, wanted: str) -> str:
        """Resolves --device. It warns if `auto` has to leave a GPU unused."""
        if wanted == "cpu" or self.num_gpus:
            return "cpu" if wanted == "cpu" else "cuda"
        if wanted == "cuda":
            cause = f": {self.gpu_fault}" if self.gpu_fault else ""
            raise ConfigError(f"--device is cuda, but torch sees no GPU{cause}")
        if self.gpu_fault:
            logger.warning(
                "WARNING: RUNNING ON THE CPU, which is far slower. This machine has an NVIDIA GPU "
                "that torch cannot use: %s. If you want the CPU, give --device cpu",
                self.gpu_fault,
            )
        return "cpu"

    def ray_resources(self, device: str, num_ranks: int) -> tuple[int, int]:
        """The GPUs and CPUs to declare to Ray. It keeps an idle process per CPU, so declare few."""
        return (self.num_gpus, 1) if self.num_gpus and device != "cpu" else (0, num_ranks)


@dataclass(frozen=True)
class EngineConfig:
    """Everything that an engine is built from. `resolve` makes one."""

    settings: Settings
    origin: hub.Origin
    folder: Path
    tokenizer_origin: hub.Origin | None  # None if the tokenizer is the model's own
    tokenizer_folder: Path
    model: ModelConfig
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, Any]
    chat_template: str | None  # overrides the model's own
    draft: Draft | None
    tree_shapes: TreeShapeSet
    device: str
    dtype: str
    context_length: int
    topology: Topology
    max_running_requests: int  # per attention group
    chunked_prefill_size: int  # per attention group

    @property
    def model_name(self) -> str:
        return (self.settings.served_model_names or [self.settings.model_path])[0]

    @property
    def identity(self) -> str:
        """The Outrider version and the model. An API server only uses replicas that match it."""
        return f"{version('outrider')} {self.origin} {self.tokenizer_origin or ''}".rstrip()

    @property
    def max_requests_per_replica(self) -> int:
        return self.max_running_requests * self.topology.attn_dp_size

    @property
    def is_behind_proxy(self) -> bool:
        """On the user's own cluster, the port is Serve's. On ours, the API servers listen on it."""
        return bool(self.settings.ray_address)

    @property
    def num_api_servers(self) -> int:
        """One is enough for CPU replicas or for Serve's proxy, and only one can follow --seed."""
        needs_one = self.device == "cpu" or self.is_behind_proxy or self.settings.seed is not None
        needs_one |= self.settings.enable_weight_updates  # it owns the weights' version
        default = 1 if needs_one else min(self.topology.max_replicas, _MAX_DEFAULT_API_SERVERS)
        return self.settings.api_server_count or default

    @property
    def watchdog_timeout(self) -> float:
        """The default is longer on a CPU, where a large model's prefill chunk can take a minute."""
        return self.settings.watchdog_timeout or (60 if self.device == "cuda" else 300)

    @property
    def has_ngram_branch(self) -> bool:
        shape, is_ngram = self.tree_shapes.largest, self.draft and self.draft.algorithm == "NGRAM"
        return bool(shape.depth if is_ngram else shape.ngram_depth)

    @property
    def window(self) -> int | None:
        """The target's largest sliding window, or None if no request can outgrow it."""
        largest = max(filter(None, self.model.windows), default=self.context_length)
        # Gemma 4's two kinds of layer have KV of different shapes, so they need two pools anyway.
        return largest if largest < self.context_length or self.model.gemma4 else None

    @property
    def cache_kinds(self) -> tuple[CacheKind, ...]:
        """The target's cache groups. The first exists even with no layers, for the drafter."""
        others = {CacheKind.SLIDING_WINDOW: self.window, CacheKind.RECURRENT: self.model.recurrent}
        return CacheKind.FULL, *(kind for kind, is_used in others.items() if is_used)

    @property
    def online_training_limits(self) -> tuple[int, int]:
        """The most output tokens in a training batch, and the most tokens in all."""
        # A small model's step takes as long as its launches, so a larger batch is nearly free.
        is_small = self.model.hidden_size * self.model.vocab_size <= 2**26
        default = (4096 if is_small else 1024) if self.device == "cuda" else 256
        num_output = self.settings.speculative_online_training_batch_tokens or default
        length = min(4 * num_output, self.context_length)
        return min(num_output, length // 2), length

    def page_size_of(self, kind: CacheKind) -> int:
        """The tokens that a column of a group's page table stands for."""
        page_size = self.settings.page_size
        return lcm(page_size, RECURRENT_BLOCK) if kind is CacheKind.RECURRENT else page_size

    def for_ranks(self) -> "EngineConfig":
        """The config to send to ranks: no keys, and defaults for the other `ServerSettings`."""
        kept = self.settings.model_dump(
            include=set(EngineSettings.model_fields), exclude_unset=True
        )
        return replace(self, settings=Settings.model_construct(**kept, **dict.fromkeys(KEY_FIELDS)))

    def effective_settings(self) -> dict[str, Any]:
        """The settings, with the resolved value of each one that was left to its default."""
        shape = self.tree_shapes.largest if self.tree_shapes.is_fixed else None
        folder = self.draft and self.draft.folder
        return self.settings.model_dump() | {
            "served_model_name": self.model_name,
            "api_server_count": self.num_api_servers,
            "device": self.device,
            "dtype": self.dtype,
            "context_length": self.context_length,
            "watchdog_timeout": self.watchdog_timeout,
            "max_running_requests": self.max_requests_per_replica,
            "chunked_prefill_size": self.chunked_prefill_size * self.topology.attn_dp_size,
            "speculative_algorithm": self.draft.algorithm if self.draft else NONE,
            "speculative_draft_model_path": folder and str(folder),
            "speculative_num_steps": shape and shape.depth,
            "speculative_eagle_topk": shape and shape.topk,
            "speculative_num_draft_tokens": shape and shape.size,
        }


def resolve(settings: Settings, hardware: Hardware) -> EngineConfig:
    """Builds the config. Weights are downloaded last, after every check that needs none.

    On a cluster they are not downloaded here: each node calls `localize`.
    """
    device = hardware.choose_device(settings.device)
    on_gpu = device == "cuda"

    settings, origin, folder = _locate_target(settings)
    model = read_model_config(folder, settings.hf_overrides)
    _warn_of_idle_overrides(settings.hf_overrides, folder, model)
    tokenizer_origin, tokenizer_folder = _locate_tokenizer(settings) or (None, folder)
    context_length = settings.context_length or model.max_position_embeddings
    if context_length > model.max_position_embeddings:
        raise ConfigError(
            f"--context-length is {context_length}, "
            f"but the model has {model.max_position_embeddings}"
        )

    dtype = _choose_dtype(settings, model, on_gpu, hardware)
    check_kv_cache_dtype(settings, dtype)
    if settings.enable_deterministic_inference:
        _check_can_be_deterministic(model, on_gpu)
    _check_returned_layers(settings, model)
    draft = find_draft(settings, model, folder, tokenizer_folder)
    topology = choose_topology(settings, model, draft.config.model if draft else None)
    if settings.disable_custom_all_reduce and not (on_gpu and topology.world_size > 1):
        logger.warning("--disable-custom-all-reduce has no effect without several GPUs")
    num_ranks = topology.world_size * topology.max_replicas
    is_one_node = settings.nnodes == 1 and not settings.ray_address
    if on_gpu and is_one_node and num_ranks > hardware.num_gpus:
        raise ConfigError(f"this layout needs {num_ranks} GPUs, but torch sees {hardware.num_gpus}")
    # As in SGLang, attention groups split these two limits, since the MLP sees all their tokens.
    max_running = settings.max_running_requests or _default_max_running(model, topology, on_gpu)
    max_running = ceil(max_running / topology.attn_dp_size)
    chunk_size = settings.chunked_prefill_size or _default_chunk_size(model, on_gpu)
    chunk_size = context_length if chunk_size == -1 else ceil(chunk_size / topology.attn_dp_size)
    tree_shapes = choose_tree_shapes(settings, model, draft, device, max_running)
    if topology.has_dedicated_draft and tree_shapes.largest == NO_SPECULATION:
        raise ConfigError("--speculative-draft-placement is dedicated, but the tree is empty")
    defaults = read_sampling_defaults(folder) if settings.sampling_defaults == "model" else {}
    config = EngineConfig(
        settings=settings,
        origin=origin,
        folder=folder,
        tokenizer_origin=tokenizer_origin,
        tokenizer_folder=tokenizer_folder,
        model=model,
        eos_token_ids=read_eos_token_ids(folder, tokenizer_folder, settings.hf_overrides),
        sampling_defaults=defaults | settings.override_generation_config,
        chat_template=settings.chat_template and read_chat_template(settings.chat_template),
        draft=draft,
        tree_shapes=tree_shapes,
        device=device,
        dtype=dtype,
        context_length=context_length,
        topology=topology,
        max_running_requests=max_running,
        chunked_prefill_size=chunk_size,
    )
    if settings.speculative_suffix_cache_size and not config.has_ngram_branch:
        raise ConfigError(
            "--speculative-suffix-cache-size needs an n-gram branch: NGRAM, "
            "or a built-in drafter with --speculative-ngram-merge on"
        )
    if settings.speculative_online_training:
        _check_can_train_online(config)
    return config if settings.is_on_a_cluster else localize(config)


def localize(config: EngineConfig, with_weights: bool = True) -> EngineConfig:
    """Returns the config with this node's paths, downloading the files if needed."""
    settings, draft = config.settings, config.draft
    patterns = _metadata_patterns(settings)
    if not with_weights or settings.load_format == "dummy":
        folder = hub.fetch(config.origin, patterns, settings.download_dir)
    else:
        draft = draft and draft.localized(settings.download_dir)  # first, as the smaller download
        needed = draft.tensor_in_target if draft else None
        folder = fetch_weights(config.origin, patterns, settings.download_dir, needed)
    config = replace(config, origin=hub.Origin(str(folder)), folder=folder, draft=draft)
    if config.tokenizer_origin is None:
        return replace(config, tokenizer_folder=folder)
    folder = hub.fetch(config.tokenizer_origin, patterns, settings.download_dir)
    return replace(config, tokenizer_origin=hub.Origin(str(folder)), tokenizer_folder=folder)


def check_kv_cache_dtype(settings: Settings, dtype: str) -> None:
    if (
        dtype != "auto"
        and not settings.has_fp8_kv
        and settings.kv_cache_dtype not in ("auto", dtype)
    ):
        raise UnsupportedError(
            f"--kv-cache-dtype {settings.kv_cache_dtype} is not supported with --dtype {dtype}: "
            "Outrider has no KV cache in another type than the weights, except FP8"
        )


def _default_chunk_size(model: ModelConfig, on_gpu: bool) -> int:
    """A larger chunk delays decoding longer, but with experts 4,096 would wait for the host."""
    return (8192 if model.moe else 4096) if on_gpu else 512


def _default_max_running(model: ModelConfig, topology: Topology, on_gpu: bool) -> int:
    """A batch that no GPU has states for would only cost graphs and working memory."""
    most = 256 if on_gpu else 64
    if not model.recurrent:
        return most
    fitting = max(_DEFAULT_STATE_BYTES * topology.tp_size // model.recurrent.state_bytes, 1)
    return min(most, 2 ** (fitting.bit_length() - 1))


def _check_returned_layers(settings: Settings, model: ModelConfig) -> None:
    has_experts = model.moe and any(map(model.is_moe, range(model.num_layers)))
    if settings.enable_return_routed_experts and not has_experts:
        raise ConfigError("--enable-return-routed-experts needs a model with experts")
    if max(settings.aux_hidden_state_layers, default=0) > model.num_layers:
        raise ConfigError(
            f"--aux-hidden-state-layers go from 0 to {model.num_layers} in this model"
        )


def _check_can_train_online(config: EngineConfig) -> None:
    flag, draft = "--speculative-online-training", config.draft
    if not (draft and config.tree_shapes.largest.depth):
        raise ConfigError(f"{flag} needs speculation, which the other flags turn off")
    if reason := why_untrainable(draft.config):
        raise ConfigError(
            f"{flag} cannot train this {draft.algorithm} drafter: {reason}. "
            "With --speculative-algorithm EAGLE3 and no draft, it starts a new head"
        )
    if config.topology.has_dedicated_draft:
        raise ConfigError(f"{flag} needs --speculative-draft-placement colocated")


def _check_can_be_deterministic(model: ModelConfig, on_gpu: bool) -> None:
    flag = "--enable-deterministic-inference"
    if model.mla or model.recurrent:
        raise ConfigError(
            f"{flag} is for models without latent attention or recurrent layers, not {model.family}"
        )
    if not on_gpu:
        raise ConfigError(
            f"{flag} needs a GPU. On a CPU, --dtype float32 gives the same tokens in any batch, "
            "though not the same last bits of a logprob"
        )


def _metadata_patterns(settings: Settings) -> list[str]:
    return hub.METADATA_FILES + (["*.py"] if settings.trust_remote_code else [])


def _locate_target(settings: Settings) -> tuple[Settings, hub.Origin, Path]:
    """As in vLLM, a `speculators` checkpoint means its target, with itself as the draft."""
    name = settings.model_path
    origin, folder = hub.locate(
        hub.Origin(name, settings.revision),
        _metadata_patterns(settings),
        settings.download_dir,
        settings.is_on_a_cluster,
    )
    target = named_target(read_fields(folder / "config.json"))
    if not target or settings.speculative_draft_model_path:
        return settings, origin, folder
    redirected = {
        "model_path": target,
        "revision": None,
        "served_model_name": settings.served_model_name or name,
        "speculative_draft_model_path": name,
        "speculative_draft_model_revision": settings.revision,
    }
    return _locate_target(settings.model_copy(update=redirected))


def _locate_tokenizer(settings: Settings) -> tuple[hub.Origin, Path] | None:
    if not (settings.tokenizer_path or settings.tokenizer_revision):
        return None
    name = settings.tokenizer_path or settings.model_path
    revision = settings.revision if name == settings.model_path else None
    origin, folder = hub.locate(
        hub.Origin(name, settings.tokenizer_revision or revision),
        _metadata_patterns(settings),
        settings.download_dir,
        settings.is_on_a_cluster,
    )
    if not any((folder / file).exists() for file in hub.TOKENIZER_FILES):
        raise ConfigError(f"--tokenizer: {name} has no tokenizer, such as a tokenizer.json")
    return origin, folder


def _warn_of_idle_overrides(overrides: dict[str, Any], folder: Path, model: ModelConfig) -> None:
    """Any name is valid in a config.json, so a misspelled one would otherwise go unnoticed."""
    if not overrides:
        return
    raw = read_fields(folder / "config.json")
    for name in sorted(new_fields(raw, overrides) - {"eos_token_id"}):
        with suppress(ConfigError):  # the other overrides need this one
            if read_model_config(folder, without_field(overrides, name)) == model:
                logger.warning("--hf-overrides: %s is not in config.json, and has no effect", name)


def _choose_dtype(settings: Settings, model: ModelConfig, on_gpu: bool, hardware: Hardware) -> str:
    if settings.dtype != "auto":
        return settings.dtype
    if on_gpu:
        return model.dtype if model.dtype in ("float16", "float32") else "bfloat16"
    # Without CPU support, 16-bit matmuls are several times slower than float32.
    return "bfloat16" if model.dtype == "bfloat16" and hardware.has_cpu_bfloat16 else "float32"
