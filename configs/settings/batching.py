"""The settings for the batch, the caches and the memory that they take."""

import logging
from typing import Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from outrider.configs.flag_values import AttentionBackend, Count
from outrider.configs.settings.base import FlagGroup

logger = logging.getLogger(__name__)

_MAX_RUNNING_REQUESTS = 2**13


class BatchSettings(FlagGroup):
    model_config = ConfigDict(title="batching and memory")

    context_length: Count | None = Field(
        None, ge=2, description="maximum tokens per request, prompt plus output"
    )
    page_size: int = Field(16, ge=1, le=2**16, description="tokens per KV cache page")
    mem_fraction_static: float = Field(
        0.88, gt=0, le=1, description="fraction of memory for weights, KV cache and buffers"
    )
    max_total_tokens: Count | None = Field(None, ge=2, description="maximum tokens in the KV cache")
    swa_full_tokens_ratio: float | None = Field(
        None, gt=0, le=1, description="ratio of sliding-window to full-attention KV tokens"
    )
    max_mamba_cache_size: int | None = Field(
        None, ge=1, description="recurrent states to keep, for running requests and the cache"
    )
    mamba_full_memory_ratio: float = Field(
        0.9, gt=0, allow_inf_nan=False, description="ratio of recurrent-state memory to KV memory"
    )
    max_running_requests: Count | None = Field(
        None, ge=1, description="maximum batch size (default: up to 256; 64 on a CPU)"
    )
    chunked_prefill_size: Count | None = Field(
        None,
        le=2**20,
        description="prompt tokens per step (default: 4096; MoE: 8192; CPU: 512; -1: no limit)",
    )
    disable_radix_cache: bool = Field(False, description="turn off prefix caching")
    enable_hierarchical_cache: bool = Field(
        False, description="keep evicted prefixes in host memory"
    )
    hicache_ratio: float = Field(
        2.0, gt=0, allow_inf_nan=False, description="size of that cache, relative to the device's"
    )
    hicache_size: float = Field(
        0, ge=0, allow_inf_nan=False, description="its size in GB for each rank, if not 0"
    )
    attention_backend: AttentionBackend | None = Field(
        None, description="kernels for long prefills (default: cudnn where it runs, else triton)"
    )
    disable_cuda_graph: bool = Field(False, description="run without CUDA graphs")
    enable_nan_detection: bool = Field(False, description="fail a request whose logits contain NaN")
    enable_deterministic_inference: bool = Field(
        False, description="make outputs bit-identical in any batch and with any drafter"
    )

    @field_validator("max_running_requests")
    @classmethod
    def _cap_batch_size(cls, size: int | None) -> int | None:
        """It is only an upper bound, and launch lines give a huge one to mean no limit."""
        if size is not None and size > _MAX_RUNNING_REQUESTS:
            logger.warning("At most %d requests run at once, not %d", _MAX_RUNNING_REQUESTS, size)
            return _MAX_RUNNING_REQUESTS
        return size

    @field_validator("chunked_prefill_size")
    @classmethod
    def _check_chunk_size(cls, size: int | None) -> int | None:
        if size is not None and size < 1 and size != -1:
            raise ValueError("must be positive, or -1 for no limit")
        return size

    @model_validator(mode="after")
    def _check_host_cache(self) -> Self:
        if self.enable_hierarchical_cache and self.disable_radix_cache:
            raise ValueError(
                "--enable-hierarchical-cache extends the prefix cache, "
                "which --disable-radix-cache turns off"
            )
        if not self.enable_hierarchical_cache and (self.hicache_size or self.hicache_ratio != 2):
            raise ValueError("--hicache-size and --hicache-ratio need --enable-hierarchical-cache")
        return self
