"""The least time that a decoding step can take: the bytes it must read, over the bandwidth."""

import time

import psutil
import torch

from ..configs.dialects import Eagle3Config
from ..configs.engine import EngineConfig
from ..configs.model import ModelConfig
from ..configs.shape import TreeShape


def read_bandwidth(device: str) -> float:
    """Bytes a second, from the quickest of a few sums over far more than the caches hold."""
    data = torch.rand(2**30 if device == "cuda" else 2**27, device=device)
    timings = []
    for _ in range(5):
        data.sum().item()
        start = time.perf_counter()
        for _ in range(8):
            total = data.sum()
        total.item()
        timings.append((time.perf_counter() - start) / 8)
    return data.nbytes / min(timings)


def step_bytes(config: EngineConfig, shape: TreeShape, num_rows: int, length: int) -> int:
    """Every matrix and every KV entry once for the target, and once a level for the draft."""
    model = config.model
    count = model.num_layers * _layer_elements(model, model.hidden_size, num_rows * length)
    count += model.vocab_size * model.hidden_size
    draft = config.draft.config if config.draft and shape.depth else None
    if draft and (own := draft.model):
        width, vocab_size = own.hidden_size, own.vocab_size
        level = own.num_layers * _layer_elements(own, width, num_rows * length)
        if isinstance(draft, Eagle3Config):  # its first layer reads twice the width
            level += _layer_elements(own, 2 * width, 0) - _layer_elements(own, width, 0)
            vocab_size = draft.draft_vocab_size
        count += shape.depth * (level + vocab_size * width)
        count += len(draft.taps) * model.hidden_size * width
    return count * getattr(torch, config.dtype).itemsize


def _layer_elements(layer: ModelConfig, input_width: int, num_entries: int) -> int:
    queries, keys = layer.num_heads * layer.head_dim, layer.num_kv_heads * layer.head_dim
    attention = input_width * (queries + 2 * keys) + queries * layer.hidden_size
    return attention + 3 * layer.hidden_size * layer.intermediate_size + 2 * keys * num_entries


def memory_in_use(config: EngineConfig) -> int | None:
    """On a GPU, the peak since the last call. On a CPU, what this process holds now."""
    if config.topology.world_size > 1:
        return None  # the ranks are other processes
    if config.device == "cpu":
        return psutil.Process().memory_info().rss
    peak = torch.cuda.max_memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    return peak


def device_name(device: str) -> str:
    return (
        torch.cuda.get_device_name()
        if device == "cuda"
        else f"{torch.get_num_threads()} CPU threads"
    )
