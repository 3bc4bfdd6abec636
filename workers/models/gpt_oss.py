"""gpt-oss: attention with sinks, and MoE in every layer, with biases throughout."""

import torch
from torch import Tensor

from outrider.workers.layers.attention import GroupedQueryAttention
from outrider.workers.layers.load_context import LoadContext
from outrider.workers.layers.moe import MoE
from outrider.workers.layers.norm import RMSNorm
from outrider.workers.layers.rotary import rotary_table
from outrider.workers.models.layer import DecoderLayer


class SinkAttention(GroupedQueryAttention):
    def __init__(
        self, context: LoadContext, name: str, cos_sin: Tensor, window: int | None
    ) -> None:
        super().__init__(context, name, cos_sin, window)
        shape = (context.config.num_heads,)
        sinks = context.read(f"{name}.sinks", shape, self.heads, torch.float32)
        self.options = self.options._replace(sinks=sinks)


class BiasedMoE(MoE):
    def __init__(self, context: LoadContext, name: str) -> None:
        super().__init__(context, name, router="router")
        shape = (self.config.num_experts,)
        self.bias = context.read(f"{name}.router.bias", shape, dtype=torch.float32)


def layers(context: LoadContext, num_positions: int) -> list[DecoderLayer]:
    cos_sin = rotary_table(context.config, num_positions, context.weights.device)
    return [
        DecoderLayer(
            RMSNorm(context, f"layers.{index}.input_layernorm"),
            SinkAttention(context, f"layers.{index}.self_attn", cos_sin, window),
            RMSNorm(context, f"layers.{index}.post_attention_layernorm"),
            BiasedMoE(context, f"layers.{index}.mlp"),
        )
        for index, window in enumerate(context.config.windows)
    ]
