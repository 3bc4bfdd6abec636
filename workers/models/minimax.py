"""MiniMax-M2, whose QK norm spans all heads, and so all ranks of an attention group."""

import torch
from torch import Tensor

from outrider.workers.distributed.groups import even_shard
from outrider.workers.layers.attention import GroupedQueryAttention, head_columns
from outrider.workers.layers.load_context import LoadContext
from outrider.workers.layers.moe import MoE
from outrider.workers.layers.norm import RMSNorm
from outrider.workers.layers.rotary import rotary_table
from outrider.workers.models.layer import DecoderLayer


class JointNormAttention(GroupedQueryAttention):
    def __init__(self, context: LoadContext, name: str, cos_sin: Tensor) -> None:
        super().__init__(context, name, cos_sin)
        config, size = context.config, self.group.size
        counts = (config.num_heads, config.num_kv_heads)
        shards = (self.heads, self.kv_heads)
        self._weights = [
            context.read(
                f"{name}.{kind}_norm.weight",
                (count * self.head_dim,),
                head_columns(heads, self.head_dim),
            )
            for kind, count, heads in zip("qk", counts, shards, strict=True)
        ]
        # Each rank that has a copy of a KV head adds its share of that head's squares.
        holders = even_shard(size, shards[1].start, config.num_kv_heads)
        num_copies = max(holders.stop - holders.start, 1)
        self._divisors = (counts[0] * self.head_dim, counts[1] * self.head_dim * num_copies)
        self._eps = config.rms_norm_eps

    def project(self, x: Tensor) -> Tensor:
        qkv, (num_queries, num_keys) = super().project(x), map(len, self._weights)
        parts = qkv[:, :num_queries], qkv[:, num_queries : num_queries + num_keys]
        own = [p.float().square().sum(1) / n for p, n in zip(parts, self._divisors, strict=True)]
        scales = (self.group.all_reduce(torch.stack(own)) + self._eps).rsqrt()  # [2, num_tokens]
        for part, scale, weight in zip(parts, scales, self._weights, strict=True):
            part.mul_(scale[:, None]).mul_(weight)
        return qkv


def layers(context: LoadContext, num_positions: int) -> list[DecoderLayer]:
    cos_sin = rotary_table(context.config, num_positions, context.weights.device)
    return [
        DecoderLayer(
            RMSNorm(context, f"layers.{index}.input_layernorm"),
            JointNormAttention(context, f"layers.{index}.self_attn", cos_sin),
            RMSNorm(context, f"layers.{index}.post_attention_layernorm"),
            MoE(context, f"layers.{index}.mlp"),
        )
        for index in range(context.config.num_layers)
    ]
