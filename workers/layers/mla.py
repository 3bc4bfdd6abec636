"""DeepSeek's multi-head latent attention (MLA), which caches one latent a token for all heads.

A head's keys and values are linear maps of the latent, and are never formed ("weight absorption").
The keys' map is applied to the query instead, and the values' to the weighted sum of latents. Every
rank of an attention group caches the same latents, which is why these models suit DP attention.

Absorbed attention takes over three times the arithmetic, so a long prefill chunk does form its keys
and values, a few heads at a time.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from outrider.kernels.attention.contiguous import (
    RotaryParts,
    contiguous_attention,
    fits_contiguous_attention,
)
from outrider.kernels.attention.metadata import AttentionMetadata, LongChunk
from outrider.kernels.attention.mla import mla_attention
from outrider.kernels.attention.mla_rope import mla_rope_and_store
from outrider.kernels.attention.options import AttentionOptions
from outrider.workers.batch.forward_batch import ForwardBatch
from outrider.workers.kv_cache.kv_pool import KVLayout
from outrider.workers.layers.attention import Attention, Queries, head_columns
from outrider.workers.layers.linear import ColumnParallelLinear, RowParallelLinear
from outrider.workers.layers.load_context import LoadContext, MatrixPart
from outrider.workers.layers.norm import RMSNorm
from outrider.workers.weights.source import ALL

_NORM_EPS = 1e-6  # of the two inner norms, whatever the config says of the others
_MAX_FORMED_HEADS = 16  # whose keys and values exist at once


class MLAAttention(Attention):
    def __init__(self, context: LoadContext, name: str, cos_sin: Tensor) -> None:
        config, dtype, self.group = context.config, context.weights.dtype, context.groups.attention
        assert config.mla
        assert config.attention_scale
        mla, heads = config.mla, self.group.shard(config.num_heads)
        self.cos_sin, self.is_interleaved = cos_sin, mla.is_interleaved
        self.head_dim, self.scale = config.head_dim, config.attention_scale
        self.cache_layout = KVLayout(
            1, 1, mla.kv_lora_rank + config.rotary_dim, context.kv_dtype, num_planes=1
        )

        def sharded(layer: str, head_dim: int) -> tuple[str, int, slice]:
            return f"{name}.{layer}", config.num_heads * head_dim, head_columns(heads, head_dim)

        queries, self.q_b_proj = sharded("q_proj", self.head_dim), None
        if rank := mla.q_lora_rank:
            queries = (f"{name}.q_a_proj", rank, ALL)
            self.q_norm = RMSNorm(context, f"{name}.q_a_layernorm", rank, _NORM_EPS)
            outputs = [sharded("q_b_proj", self.head_dim)]
            self.q_b_proj = ColumnParallelLinear(context, outputs, rank)
        outputs = [queries, (f"{name}.kv_a_proj_with_mqa", self.cache_layout.head_dim, ALL)]
        self.qkv_a_proj = ColumnParallelLinear(context, outputs, config.hidden_size)
        self.kv_norm = RMSNorm(context, f"{name}.kv_a_layernorm", mla.kv_lora_rank, _NORM_EPS)

        # Each head has a part of its key that RoPE leaves alone (`nope_dim`), and a value.
        dims = [self.head_dim - config.rotary_dim, mla.v_head_dim]
        layer, size, rows = sharded("kv_b_proj", sum(dims))
        maps = context.read_dequantized(MatrixPart(layer, (size, mla.kv_lora_rank), rows))
        self.maps = maps.view(-1, sum(dims), mla.kv_lora_rank)
        # [num_heads, nope_dim, rank] and [num_heads, value_dim, rank]
        self.to_keys, self.to_values = self.maps.split(dims, dim=1)
        self._num_formed_heads = math.gcd(len(self.maps), _MAX_FORMED_HEADS)
        self._forms_keys = maps.is_cpu or fits_contiguous_attention(maps, *dims, config.rotary_dim)
        formed_bytes = self._num_formed_heads * sum(dims) * dtype.itemsize
        self.workspace_bytes_per_key = self.cache_layout.gathered_bytes(dtype) + formed_bytes
        o_proj = sharded("o_proj", mla.v_head_dim)
        self.o_proj = RowParallelLinear(context, self.group, *o_proj, bias=False)

    def store(self, x: Tensor, forward_batch: ForwardBatch, kv: Tensor) -> Queries:
        (num_heads, nope_dim, rank), slot_size = self.to_keys.shape, self.cache_layout.head_dim
        q, compressed_kv = self.qkv_a_proj(x).tensor_split([-slot_size], dim=1)
        if self.q_b_proj:
            q = self.q_b_proj(self.q_norm(q.contiguous())[0])
        q = q.unflatten(1, (num_heads, self.head_dim))
        queries = x.new_empty(len(x), num_heads, slot_size)
        _matmul_per_head(q[..., :nope_dim], self.to_keys, queries[..., :rank])
        mla_rope_and_store(
            q[..., nope_dim:],
            compressed_kv,
            forward_batch.positions,
            forward_batch.slots,
            self.cos_sin,
            self.is_interleaved,
            self.kv_norm.weight,
            self.kv_norm.eps,
            kv,
            queries,
        )
        return Queries(queries, unabsorbed=q[..., :nope_dim])

    def attend(self, queries: Queries, parts: Sequence[AttentionMetadata], kv: Tensor) -> Tensor:
        num_heads, value_dim, rank = self.to_values.shape
        latents = queries.heads.new_empty(len(queries.heads), num_heads, rank)
        splits = [part.by_length if self._forms_keys else ([], [part]) for part in parts]
        for run in (run for _, runs in splits for run in runs):
            mla_attention(queries.heads, kv, run, self.scale, latents)
        values = latents.new_empty(len(latents), num_heads, value_dim)
        _matmul_per_head(latents, self.to_values.mT, values)
        for chunk in (chunk for long_chunks, _ in splits for chunk in long_chunks):
            self._attend_unabsorbed(queries, chunk, kv, values)
        return self.group.all_reduce(self.o_proj(values.flatten(1)))

    def _attend_unabsorbed(
        self, queries: Queries, chunk: LongChunk, kv: Tensor, out: Tensor
    ) -> None:
        assert queries.unabsorbed is not None
        (num_heads, nope_dim, rank), tokens = self.to_keys.shape, chunk.tokens
        cached = kv[0].index_select(0, chunk.key_slots).to(out.dtype)
        latents, rotary_keys = cached.tensor_split([rank], dim=2)
        options = AttentionOptions(self.scale)
        for first in range(0, num_heads, self._num_formed_heads):
            heads = slice(first, first + self._num_formed_heads)
            formed = F.linear(latents[:, 0], self.maps[heads].flatten(0, 1))
            formed = formed.unflatten(1, (self._num_formed_heads, -1))  # [num_keys, heads, dims]
            keys, values = formed.tensor_split([nope_dim], dim=2)
            rotary = RotaryParts(queries.heads[tokens, heads, rank:], rotary_keys)
            nope = queries.unabsorbed[tokens, heads]
            contiguous_attention(nope, keys, values, rotary, options, out[tokens, heads])
            del formed, keys, values  # before the next are allocated


def _matmul_per_head(
    x: Tensor,  # [num_tokens, num_heads, num_inputs]
    maps: Tensor,  # [num_heads, num_inputs, num_outputs]
    out: Tensor,  # [num_tokens, num_heads, num_outputs]
) -> None:
    torch.bmm(x.transpose(0, 1), maps, out=out.transpose(0, 1))
