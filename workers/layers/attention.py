"""The attention interface, and grouped-query attention (GQA)."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.configs.cache_kind import CacheKind
from outrider.kernels.activation import sigmoid_mul
from outrider.kernels.attention.batch_invariant import batch_invariant_attention
from outrider.kernels.attention.fp8_kv import store_fp8
from outrider.kernels.attention.metadata import AttentionMetadata
from outrider.kernels.attention.paged import paged_attention
from outrider.kernels.attention.rope import HeadNorms, rope_and_store
from outrider.workers.batch.forward_batch import ForwardBatch
from outrider.workers.kv_cache.kv_pool import KVLayout
from outrider.workers.layers.linear import ColumnParallelLinear, RowParallelLinear
from outrider.workers.layers.load_context import LoadContext
from outrider.workers.layers.mixer import Mixer
from outrider.workers.layers.norm import RMSNorm


class Queries(NamedTuple):
    heads: Tensor  # [num_tokens, num_heads, head_dim]
    output_gates: Tensor | None = None  # [num_tokens, num_heads * head_dim]
    unabsorbed: Tensor | None = None  # [num_tokens, num_heads, nope_dim], in MLA

    def select(self, tokens: Tensor) -> "Queries":
        """For one query a sequence, which has no use for `unabsorbed`."""
        gates = None if self.output_gates is None else self.output_gates.index_select(0, tokens)
        return Queries(self.heads.index_select(0, tokens), gates)


class Attention(Mixer):
    """Storing KV and attending are separate: a drafter stores many tokens, and attends from few."""

    cache_kind = CacheKind.FULL
    cache_layout: KVLayout
    kv_scales = (1.0, 1.0)  # of the keys and the values in an FP8 cache

    def __call__(
        self,
        x: Tensor,  # [num_tokens, input_size]
        forward_batch: ForwardBatch,
        cache: Tensor,  # [num_planes, num_slots, num_kv_heads, head_dim]
    ) -> Tensor:
        return self.attend(self.store(x, forward_batch, cache), forward_batch.parts, cache)

    @abstractmethod
    def store(self, x: Tensor, forward_batch: ForwardBatch, kv: Tensor) -> Queries:
        """Writes the tokens' KV, and returns their queries."""

    @abstractmethod
    def attend(self, queries: Queries, parts: Sequence[AttentionMetadata], kv: Tensor) -> Tensor:
        """Attention, the output projection and its all-reduce: [num_tokens, hidden_size]."""

    @contextmanager
    def _writing(
        self, forward_batch: ForwardBatch, kv: Tensor, dtype: torch.dtype
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The slots and the tensor to write KV of `dtype` to. FP8 is rounded from a buffer."""
        if kv.dtype == dtype:
            yield forward_batch.slots, kv
            return
        fresh = kv.new_empty(len(kv), len(forward_batch.slots), *kv.shape[2:], dtype=dtype)
        yield forward_batch.token_indices, fresh
        store_fp8(fresh, forward_batch.slots, self.kv_scales, kv)


def head_columns(heads: slice, head_dim: int) -> slice:
    return slice(heads.start * head_dim, heads.stop * head_dim)


class GroupedQueryAttention(Attention):
    def __init__(
        self,
        context: LoadContext,
        name: str,
        cos_sin: Tensor,
        window: int | None = None,
        input_size: int | None = None,  # if not `hidden_size`
    ) -> None:
        config, self.group = context.config, context.groups.attention
        self.head_dim = config.head_dim
        if context.has_fp8_kv:
            self.kv_scales = (_kv_scale(context, name, "k"), _kv_scale(context, name, "v"))
        self.scale = (config.attention_scale or self.head_dim**-0.5) * self.kv_scales[0]
        self.cos_sin, self.window = cos_sin, window
        self._attend = batch_invariant_attention if context.batch_invariant else paged_attention
        heads, kv_heads = self.group.shard_heads(config.num_heads, config.num_kv_heads)
        if window and context.has_window_pool:
            self.cache_kind = CacheKind.SLIDING_WINDOW
        self.cache_layout = KVLayout(
            1, kv_heads.stop - kv_heads.start, self.head_dim, context.kv_dtype
        )
        self.workspace_bytes_per_key = self.cache_layout.gathered_bytes(context.weights.dtype)
        queries = (config.num_heads * self.head_dim, head_columns(heads, self.head_dim))
        keys = (config.num_kv_heads * self.head_dim, head_columns(kv_heads, self.head_dim))
        to_queries, to_gates = [(f"{name}.q_proj", *queries)], []
        if config.attention_output_gate:  # q_proj has each head's query and then its gate
            rows = range(2 * heads.start, 2 * heads.stop)
            parts = (head_columns(slice(row, row + 1), self.head_dim) for row in rows)
            shards = [(f"{name}.q_proj", 2 * queries[0], part) for part in parts]
            to_queries, to_gates = shards[::2], shards[1::2]
        outputs = [*to_queries, (f"{name}.k_proj", *keys), (f"{name}.v_proj", *keys), *to_gates]
        self._gates_size = len(to_gates) * self.head_dim
        input_size = input_size or config.hidden_size
        self.qkv_proj = ColumnParallelLinear(context, outputs, input_size, config.qkv_bias)
        self.o_proj = RowParallelLinear(
            context, self.group, f"{name}.o_proj", *queries, config.output_bias
        )
        self.head_norms = None
        if config.qk_norm:
            query, key = (RMSNorm(context, f"{name}.{n}_norm", self.head_dim) for n in "qk")
            self.head_norms = HeadNorms(query.weight, key.weight, config.rms_norm_eps)

    def project(self, x: Tensor) -> Tensor:
        """This rank's queries, keys, values and any gates, side by side."""
        return self.qkv_proj(x)

    def store(self, x: Tensor, forward_batch: ForwardBatch, kv: Tensor) -> Queries:
        qkv, gates = self.project(x), None
        if self._gates_size:
            qkv, gates = qkv.tensor_split([-self._gates_size], dim=1)
        qkv = qkv.view(len(x), -1, self.head_dim)
        with self._writing(forward_batch, kv, x.dtype) as (slots, to):
            positions = forward_batch.positions
            heads = rope_and_store(qkv, positions, slots, self.cos_sin, to, self.head_norms)
        return Queries(heads, gates)

    def attend(self, queries: Queries, parts: Sequence[AttentionMetadata], kv: Tensor) -> Tensor:
        attended = queries.heads.new_empty(queries.heads.shape)
        for metadata in parts:
            self._attend(queries.heads, kv, metadata, self.window, attended, self.scale)
        attended = attended.flatten(1)
        if self.kv_scales[1] != 1:
            attended *= self.kv_scales[1]
        if queries.output_gates is not None:
            attended = sigmoid_mul(attended, queries.output_gates)
        return self.group.all_reduce(self.o_proj(attended))


def _kv_scale(context: LoadContext, name: str, plane: str) -> float:
    """Each quantizer has its own name for it. With none, the scale is 1, as in vLLM and SGLang."""
    ends = (f"{plane}_scale", f"{plane}_proj.{plane}_scale", f"attn.{plane}_scale", "kv_scale")
    found = [f"{name}.{end}" for end in ends if f"{name}.{end}" in context.weights]
    return context.weights.read_scale(found[0]) if found else 1.0
