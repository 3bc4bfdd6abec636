"""Gemma 3, which also normalizes the outputs of attention and of the MLP."""

from dataclasses import dataclass

from torch import Tensor

from outrider.workers.layers.attention import GroupedQueryAttention
from outrider.workers.layers.load_context import LoadContext
from outrider.workers.layers.mixer import Mixer
from outrider.workers.layers.mlp import GatedMLP
from outrider.workers.layers.norm import RMSNorm
from outrider.workers.layers.rotary import rotary_table
from outrider.workers.models.layer import DecoderLayer


@dataclass(frozen=True)
class SandwichLayer(DecoderLayer):
    mixer_output_norm: RMSNorm
    mlp_output_norm: RMSNorm

    def post_mixer(self, mixed: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        x, residual = super().post_mixer(self.mixer_output_norm(mixed)[0], residual)
        return self.mlp_output_norm(x)[0], residual


def layers(context: LoadContext, num_positions: int) -> list[DecoderLayer]:
    config, device = context.config, context.weights.device
    tables = {w: rotary_table(config.of_layer(w), num_positions, device) for w in {*config.windows}}
    return [
        sandwich_layer(
            context,
            f"layers.{index}",
            GroupedQueryAttention(context, f"layers.{index}.self_attn", tables[window], window),
            GatedMLP(context, f"layers.{index}.mlp", config.intermediate_size),
        )
        for index, window in enumerate(config.windows)
    ]


def sandwich_layer(context: LoadContext, name: str, mixer: Mixer, mlp: GatedMLP) -> SandwichLayer:
    return SandwichLayer(
        input_norm=RMSNorm(context, f"{name}.input_layernorm"),
        mixer=mixer,
        mixer_output_norm=RMSNorm(context, f"{name}.post_attention_layernorm"),
        mlp_norm=RMSNorm(context, f"{name}.pre_feedforward_layernorm"),
        mlp=mlp,
        mlp_output_norm=RMSNorm(context, f"{name}.post_feedforward_layernorm"),
    )
