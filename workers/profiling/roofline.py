"""The roofline of a decode step: the bytes that it must read, over the memory bandwidth."""

import time
from dataclasses import replace

import psutil
import torch

from outrider.configs.checkpoint import hub
from outrider.configs.engine import EngineConfig
from outrider.configs.models.model_config import ModelConfig
from outrider.configs.speculative.block_config import BlockConfig
from outrider.configs.speculative.draft_config import AssistantConfig, Eagle3Config, MTPConfig
from outrider.configs.speculative.tree_shape import TreeShape
from outrider.workers.drafters.checkpoint import read_token_map


def read_bandwidth(device: str, num_bytes: int | None = None) -> float:
    """Memory bandwidth in bytes a second, from the fastest of a few sums over a huge tensor."""
    data = torch.rand((num_bytes or (2**32 if device == "cuda" else 2**29)) // 4, device=device)
    timings = []
    for _ in range(5):
        data.sum().item()
        start = time.perf_counter()
        for _ in range(8):
            total = data.sum()
        total.item()
        timings.append((time.perf_counter() - start) / 8)
    return data.nbytes / min(timings)


def step_bytes(
    config: EngineConfig,
    shape: TreeShape,
    num_rows: int,
    length: int,
    experts_used: float | None = None,  # in a target layer; by default, under random routing
) -> int:
    """The bytes that a step reads: the target's weights and KV once, and a draft's once a level."""
    model = config.model.quantized(config.settings.quantization)
    itemsize = getattr(torch, config.dtype).itemsize
    experts_used = experts_used or expected_experts(model, num_rows * shape.size)
    on_gpu = config.device == "cuda"
    count = _model_bytes(model, itemsize, on_gpu, experts_used, num_rows)
    count += (
        num_rows * _kv_elements(model, length) * (1 if config.settings.has_fp8_kv else itemsize)
    )
    if (draft := config.draft) and isinstance(draft.config, BlockConfig) and shape.depth:
        count += _block_draft_bytes(draft.config, shape, num_rows, length, itemsize, on_gpu)
    elif draft and (draft_model := draft.config.model) and shape.depth:
        hidden, used = draft_model.hidden_size, expected_experts(draft_model, num_rows * shape.topk)
        draft_step = _model_bytes(draft_model, itemsize, on_gpu, used, num_rows)
        draft_step += num_rows * _kv_elements(draft_model, length) * itemsize
        draft_vocab_size = draft_model.vocab_size
        if isinstance(draft.config, Eagle3Config):  # its first layer's input is twice as large
            num_heads = draft_model.num_heads + 2 * draft_model.num_kv_heads
            draft_step += num_heads * draft_model.head_dim * hidden * itemsize
            draft_vocab_size = draft.config.draft_vocab_size
        elif draft.token_map:
            path = hub.fetch_file(draft.token_map, config.settings.download_dir)
            draft_vocab_size = len(read_token_map(str(path), draft_model.vocab_size))
        draft_step -= (draft_model.vocab_size - draft_vocab_size) * hidden * itemsize
        projection = len(draft.config.aux_layers) * model.hidden_size * hidden * itemsize
        if isinstance(draft.config, MTPConfig | AssistantConfig):  # it projects in every pass
            draft_step, projection = draft_step + 2 * projection, 0
        if isinstance(draft.config, MTPConfig | Eagle3Config) and on_gpu and itemsize == 2:
            draft_step -= draft_vocab_size * hidden  # its LM head is in FP8
        count += shape.depth * draft_step + projection
    return int(count)


def _block_draft_bytes(
    config: BlockConfig, shape: TreeShape, num_rows: int, length: int, itemsize: int, on_gpu: bool
) -> float:
    model, vocab_size = config.model, config.draft_vocab_size
    count = _model_bytes(replace(model, vocab_size=0), itemsize, on_gpu, 0, num_rows)
    is_head_in_fp8 = on_gpu and itemsize == 2 and vocab_size == model.vocab_size
    count += vocab_size * model.hidden_size * (1 if is_head_in_fp8 else itemsize)
    markov = shape.depth * vocab_size * config.markov.rank if config.markov else 0
    projection = len(config.aux_layers) * model.hidden_size**2
    return count + (markov + projection + num_rows * _kv_elements(model, length)) * itemsize


def expected_experts(model: ModelConfig, num_tokens: int) -> float:
    """The distinct experts of a layer that `num_tokens` use, if routing is uniform."""
    if not (moe := model.moe):
        return 0
    return moe.num_experts * (1 - (1 - moe.top_k / moe.num_experts) ** num_tokens)


def _model_bytes(
    model: ModelConfig,
    itemsize: int,
    keeps_quantized: bool,
    experts_used: float,
    num_rows: int,
) -> float:
    """One forward pass, less its KV. Norms, biases and FP8's scales are too small to count."""

    def bytes_per_weight(layer: str) -> float:
        if keeps_quantized and (four_bit := model.four_bit) and four_bit.applies_to(layer):
            return 0.5 + (4 if four_bit.encoding == "int4" else 1) / four_bit.group_size
        return 1 if keeps_quantized and model.fp8 else itemsize

    hidden, num_matrices = model.hidden_size, 3 if model.has_gated_mlp else 2  # of an MLP
    mixers, mlps, experts, other = 0, 0, 0.0, model.vocab_size * hidden
    for layer, window in enumerate(model.windows):
        if model.has_attention(layer):
            mixers += _attention_elements(model.of_layer(window))[0]
        if model.recurrent and model.is_recurrent(layer):
            mixers += hidden * (model.recurrent.num_channels + 2 * model.recurrent.values_size)
        if (moe := model.moe) and model.is_moe(layer):
            width = moe.latent_size or hidden
            experts += num_matrices * experts_used * moe.intermediate_size * width
            mlps += num_matrices * hidden * moe.shared_intermediate_size
            mlps += 2 * hidden * (moe.latent_size or 0)
            other += moe.num_experts * hidden
        if model.has_mlp(layer) and (model.gemma4 or not model.is_moe(layer)):
            mlps += num_matrices * hidden * model.intermediate_size
    by_name = {"self_attn.": mixers, "mlp.": mlps, "mlp.experts.": experts}
    linear = sum(count * bytes_per_weight(f"layers.0.{name}") for name, count in by_name.items())
    states = 2 * num_rows * model.recurrent.state_bytes if model.recurrent else 0  # and written
    return linear + other * itemsize + states


def _kv_elements(model: ModelConfig, length: int) -> int:
    """What one request's attention reads, in all layers."""
    windows = (window for n, window in enumerate(model.windows) if model.has_attention(n))
    return sum(
        _attention_elements(model.of_layer(w))[1] * min(length, w or length) for w in windows
    )


def _attention_elements(model: ModelConfig) -> tuple[int, int]:
    """The elements in one layer's attention matrices, and in one of its KV slots."""
    hidden, queries = model.hidden_size, model.num_heads * model.head_dim
    if not (mla := model.mla):
        slot = 2 * model.num_kv_heads * model.head_dim
        return hidden * ((2 + model.attention_output_gate) * queries + slot), slot
    slot, values = mla.kv_lora_rank + model.rotary_dim, model.num_heads * mla.v_head_dim
    to_queries = mla.q_lora_rank * (hidden + queries) if mla.q_lora_rank else hidden * queries
    from_latent = mla.kv_lora_rank * (queries - model.num_heads * model.rotary_dim + values)
    return to_queries + from_latent + hidden * (slot + values), slot


def memory_in_use(config: EngineConfig) -> int | None:
    """Bytes in use: on a GPU the peak since the last call, on a CPU what this process holds now."""
    if config.topology.world_size > 1:
        return None  # the ranks are other processes
    if config.device == "cpu":
        return psutil.Process().memory_info().rss
    peak = torch.cuda.max_memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    return peak


def device_name(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    return f"{torch.get_num_threads()} CPU threads"
