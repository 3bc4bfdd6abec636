"""Bailing-MoE (Ling): GLM-4.5's layers, with the queries, keys and values in one tensor."""

from torch import Tensor

from outrider.workers.layers.attention import GroupedQueryAttention, head_columns
from outrider.workers.layers.linear import Shard, replicated_linear
from outrider.workers.layers.load_context import LoadContext
from outrider.workers.layers.mlp import GatedMLP
from outrider.workers.layers.moe import MoE
from outrider.workers.layers.norm import RMSNorm
from outrider.workers.layers.rotary import rotary_table
from outrider.workers.models.layer import DecoderLayer, MTPLayer


class FusedAttention(GroupedQueryAttention):
    def projections(
        self, context: LoadContext, name: str, values_from: str
    ) -> tuple[list[Shard], list[Shard]]:
        num_heads, num_kv_heads = context.config.num_heads, context.config.num_kv_heads
        size, own = (num_heads + 2 * num_kv_heads) * self.head_dim, self.kv_heads
        firsts = (num_heads, num_heads + num_kv_heads)  # of the keys' heads and the values'
        heads = [self.heads, *(slice(first + own.start, first + own.stop) for first in firsts)]
        return [
            (f"{name}.query_key_value", size, head_columns(h, self.head_dim)) for h in heads
        ], []


def layers(context: LoadContext, num_positions: int) -> list[DecoderLayer]:
    config = context.config
    cos_sin = rotary_table(config, num_positions, context.weights.device)
    indices = range(config.num_layers)
    return [_layer(context, f"layers.{index}", cos_sin, config.is_moe(index)) for index in indices]


def mtp_layer(context: LoadContext, index: int, num_positions: int) -> MTPLayer:
    name, config = f"layers.{index}", context.config
    mtp = MTPLayer(
        RMSNorm(context, f"{name}.enorm"),
        RMSNorm(context, f"{name}.hnorm"),
        replicated_linear(context, f"{name}.eh_proj", 2 * config.hidden_size),
        _layer(context, name, rotary_table(config, num_positions, context.weights.device), True),
        RMSNorm(context, f"{name}.final_layernorm"),
    )
    context.weights.check_all_read(prefix=f"{name}.")
    return mtp


def _layer(context: LoadContext, name: str, cos_sin: Tensor, is_moe: bool) -> DecoderLayer:
    mlp = f"{name}.mlp"
    return DecoderLayer(
        RMSNorm(context, f"{name}.input_layernorm"),
        FusedAttention(context, f"{name}.attention", cos_sin),
        RMSNorm(context, f"{name}.post_attention_layernorm"),
        MoE(context, mlp) if is_moe else GatedMLP(context, mlp, context.config.intermediate_size),
    )
