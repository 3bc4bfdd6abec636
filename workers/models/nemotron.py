"""Nemotron-H: each layer is Mamba2, attention without RoPE, an MLP or a MoE."""

from torch import Tensor

from outrider.workers.layers.attention import GroupedQueryAttention
from outrider.workers.layers.linear import replicated_linear
from outrider.workers.layers.load_context import LoadContext
from outrider.workers.layers.mlp import UngatedMLP
from outrider.workers.layers.moe import MoE
from outrider.workers.layers.norm import RMSNorm
from outrider.workers.layers.recurrent import Mamba2
from outrider.workers.layers.rotary import no_rotation_table
from outrider.workers.models.layer import DecoderLayer, Layer, MixerLayer, MLPLayer, MTPLayer


def layers(context: LoadContext, num_positions: int) -> list[Layer]:
    cos_sin = no_rotation_table(num_positions, context.weights.device)
    return [_layer(context, index, cos_sin) for index in range(context.config.num_layers)]


def mtp_layer(context: LoadContext, index: int, num_positions: int) -> MTPLayer:
    cos_sin = no_rotation_table(num_positions, context.weights.device)
    first, second = "mtp.layers.0", "mtp.layers.1"
    layer = DecoderLayer(
        RMSNorm(context, f"{first}.norm"),
        GroupedQueryAttention(context, f"{first}.mixer", cos_sin),
        RMSNorm(context, f"{second}.norm"),
        MoE(context, f"{second}.mixer"),
    )
    mtp = MTPLayer(
        RMSNorm(context, f"{first}.enorm"),
        RMSNorm(context, f"{first}.hnorm"),
        replicated_linear(context, f"{first}.eh_proj", 2 * context.config.hidden_size),
        layer,
        RMSNorm(context, f"{second}.final_layernorm"),
    )
    for name in (first, second):
        context.weights.check_all_read(prefix=f"{name}.")
    return mtp


def _layer(context: LoadContext, index: int, cos_sin: Tensor) -> Layer:
    config, name = context.config, f"layers.{index}.mixer"
    norm = RMSNorm(context, f"layers.{index}.norm")
    if config.is_recurrent(index):
        return MixerLayer(norm, Mamba2(context, name))
    if config.has_attention(index):
        return MixerLayer(norm, GroupedQueryAttention(context, name, cos_sin))
    if config.is_moe(index):
        return MLPLayer(norm, MoE(context, name))
    return MLPLayer(norm, UngatedMLP(context, name, config.intermediate_size))
