"""The attention interface, and grouped-query attention (GQA)."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.configs.cache_kind import CacheKind
from outrider.kernels.activation import sigmoid_mul
from outrider.kernels.attention.batch_invariant import batch_invariant_attention
from outrider.kernels.attention.cudnn import fits_cudnn_attention, plan_cudnn_attention
from outrider.kernels.attention.metadata import AttentionMetadata
from outrider.kernels.attention.options import AttentionOptions
from outrider.kernels.attention.paged import gathers_long_chunks, paged_attention
from outrider.kernels.attention.rope import HeadNorms, rope_and_store
from outrider.workers.batch.forward_batch import ForwardBatch
from outrider.workers.kv_cache.kv_pool import KVLayout
from outrider.workers.layers.linear import ColumnParallelLinear, RowParallelLinear, Shard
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


def head_columns(heads: slice, head_dim: int) -> slice:
    return slice(heads.start * head_dim, heads.stop * head_dim)


class PagedAttention(Attention):
    """Attends to keys and values in the paged cache. A subclass says where those come from."""

    def __init__(
        self,
        context: LoadContext,
        name: str,
        cos_sin: Tensor,
        window: int | None,
        kv_scales: tuple[float, float],  # of the keys and the values in an FP8 cache
    ) -> None:
        config, self.group, self.kv_scales = context.config, context.groups.attention, kv_scales
        self.head_dim, self.cos_sin = config.head_dim, cos_sin
        scale, windows = config.attention_scale or self.head_dim**-0.5, (window, context.max_window)
        least = min(filter(None, windows), default=None)
        self.options = AttentionOptions(
            scale * kv_scales[0],
            least,
            may_use_cudnn=context.uses_cudnn,
            max_skinny_tokens=context.max_skinny_tokens,
        )
        self._attend = batch_invariant_attention if context.batch_invariant else paged_attention
        self.heads, self.kv_heads = self.group.shard_heads(config.num_heads, config.num_kv_heads)
        if window and context.has_window_pool:
            self.cache_kind = CacheKind.SLIDING_WINDOW
        num_kv_heads = self.kv_heads.stop - self.kv_heads.start
        self.cache_layout = KVLayout(1, num_kv_heads, self.head_dim, context.kv_dtype)
        self.workspace_bytes_per_key = self.cache_layout.gathered_bytes(context.weights.dtype)
        self.query_rows = (
            config.num_heads * self.head_dim,
            head_columns(self.heads, self.head_dim),
        )
        self.o_proj = RowParallelLinear(
            context, self.group, f"{name}.o_proj", *self.query_rows, config.output_bias
        )

    def attend(self, queries: Queries, parts: Sequence[AttentionMetadata], kv: Tensor) -> Tensor:
        attended = queries.heads.new_empty(queries.heads.shape)
        for metadata in parts:
            self._attend(queries.heads, kv, metadata, self.options, attended)
        return self.project_output(attended.flatten(1), queries.output_gates)

    def plan_long_prefills(self, dtype: torch.dtype, max_queries: int, max_keys: int) -> None:
        num_heads = self.heads.stop - self.heads.start
        heads = self.cos_sin.new_empty(0, num_heads, self.head_dim, dtype=dtype)
        fits = fits_cudnn_attention(max_queries, max_keys, self.head_dim, self.options)
        if fits and gathers_long_chunks(heads):
            plan_cudnn_attention(heads, self.cache_layout.num_kv_heads, max_queries, max_keys)

    def project_output(self, attended: Tensor, gates: Tensor | None = None) -> Tensor:
        if self.kv_scales[1] != 1:
            attended *= self.kv_scales[1]
        if gates is not None:
            attended = sigmoid_mul(attended, gates)
        return self.group.all_reduce(self.o_proj(attended))


class GroupedQueryAttention(PagedAttention):
    def __init__(
        self,
        context: LoadContext,
        name: str,
        cos_sin: Tensor,
        window: int | None = None,
        input_size: int | None = None,  # if not `hidden_size`
        values_from: str = "v_proj",
    ) -> None:
        scales = (_kv_scale(context, name, "k"), _kv_scale(context, name, "v"))
        super().__init__(context, name, cos_sin, window, scales)
        config = context.config
        outputs, to_gates = self.projections(context, name, values_from)
        self._gates_size = len(to_gates) * self.head_dim
        input_size = input_size or config.hidden_size
        self.qkv_proj = ColumnParallelLinear(
            context, outputs + to_gates, input_size, config.qkv_bias
        )
        self.head_norms = None
        if config.qk_norm:
            query, key = (RMSNorm(context, f"{name}.{n}_norm", self.head_dim) for n in "qk")
            self.head_norms = HeadNorms(query.weight, key.weight, key.eps, config.value_norm)

    def projections(
        self, context: LoadContext, name: str, values_from: str
    ) -> tuple[list[Shard], list[Shard]]:
        """Where the checkpoint has this rank's queries, keys and values, and any output gates."""
        keys_size = context.config.num_kv_heads * self.head_dim
        keys = (keys_size, head_columns(self.kv_heads, self.head_dim))
        to_kv = [(f"{name}.k_proj", *keys), (f"{name}.{values_from}", *keys)]
        if not context.config.attention_output_gate:
            return [(f"{name}.q_proj", *self.query_rows), *to_kv], []
        rows = range(2 * self.heads.start, 2 * self.heads.stop)  # each head's query, then its gate
        parts = (head_columns(slice(row, row + 1), self.head_dim) for row in rows)
        shards = [(f"{name}.q_proj", 2 * self.query_rows[0], part) for part in parts]
        return shards[::2] + to_kv, shards[1::2]

    def project(self, x: Tensor) -> Tensor:
        """This rank's queries, keys, values and any gates, side by side."""
        return self.qkv_proj(x)

    def store(self, x: Tensor, forward_batch: ForwardBatch, kv: Tensor) -> Queries:
        return self.store_projected(self.project(x), forward_batch, kv)

    def store_projected(self, qkv: Tensor, forward_batch: ForwardBatch, kv: Tensor) -> Queries:
        gates = None
        if self._gates_size:
            qkv, gates = qkv.tensor_split([-self._gates_size], dim=1)
        qkv = qkv.view(len(qkv), -1, self.head_dim)
        places = (forward_batch.positions, forward_batch.slots)
        heads = rope_and_store(qkv, *places, self.cos_sin, kv, self.head_norms, self.kv_scales)
        return Queries(heads, gates)


class KVSharingAttention(PagedAttention):
    """It has only queries, and reads the keys and values that an earlier layer has cached."""

    shares_cache = True

    def __init__(
        self,
        context: LoadContext,
        name: str,
        cos_sin: Tensor,
        window: int | None,
        owner: PagedAttention,
    ) -> None:
        super().__init__(context, name, cos_sin, window, owner.kv_scales)
        self.cache_kind, self.cache_layout = owner.cache_kind, owner.cache_layout
        config, outputs = context.config, [(f"{name}.q_proj", *self.query_rows)]
        self.q_proj = ColumnParallelLinear(context, outputs, config.hidden_size, config.qkv_bias)
        norm = RMSNorm(context, f"{name}.q_norm", self.head_dim)
        self.head_norms = HeadNorms(norm.weight, norm.weight, norm.eps)
        for unused in ("k_", "v_"):  # some checkpoints have them all the same
            context.weights.skip(f"{name}.{unused}")

    def queries(self, x: Tensor, positions: Tensor) -> Tensor:
        """[num_tokens, num_heads, head_dim]"""
        heads = self.q_proj(x).view(len(x), -1, self.head_dim)
        return rope_and_store(heads, positions, positions, self.cos_sin, None, self.head_norms)

    def store(self, x: Tensor, forward_batch: ForwardBatch, kv: Tensor) -> Queries:
        return Queries(self.queries(x, forward_batch.positions))


def _kv_scale(context: LoadContext, name: str, plane: str) -> float:
    """Each quantizer has its own name for it. With none, the scale is 1, as in vLLM and SGLang."""
    ends = (f"{plane}_scale", f"{plane}_proj.{plane}_scale", f"attn.{plane}_scale", "kv_scale")
    found = [f"{name}.{end}" for end in ends if f"{name}.{end}" in context.weights]
    return context.weights.read_scale(found[0]) if found and context.has_fp8_kv else 1.0
