"""Apertus, whose MLP's activation is xIELU: quadratic above zero, and exponential below."""

import torch
import torch.nn.functional as F
from torch import Tensor

from outrider.workers.layers.attention import GroupedQueryAttention
from outrider.workers.layers.load_context import LoadContext
from outrider.workers.layers.mlp import UngatedMLP
from outrider.workers.layers.norm import RMSNorm
from outrider.workers.layers.rotary import rotary_table
from outrider.workers.models.layer import DecoderLayer

_SHAPES = {"alpha_p": (1,), "alpha_n": (1,), "beta": (), "eps": ()}


class Xielu:
    def __init__(self, context: LoadContext, name: str) -> None:
        read, derive = context.read, context.parameters.derive
        above, below, self._slope, self._cutoff = (
            read(f"{name}.{key}", shape, dtype=torch.float32) for key, shape in _SHAPES.items()
        )
        self._above = derive(lambda: F.softplus(above))
        self._below = derive(lambda: self._slope + F.softplus(below))

    def __call__(self, x: Tensor) -> Tensor:
        wide = x.float()
        negative = self._below * (wide.clamp(max=self._cutoff).expm1() - wide)
        curve = torch.where(wide > 0, self._above * wide.square(), negative)
        return (curve + self._slope * wide).to(x.dtype)


def layers(context: LoadContext, num_positions: int) -> list[DecoderLayer]:
    config = context.config
    cos_sin = rotary_table(config, num_positions, context.weights.device)
    return [
        DecoderLayer(
            RMSNorm(context, f"{name}.attention_layernorm"),
            GroupedQueryAttention(context, f"{name}.self_attn", cos_sin),
            RMSNorm(context, f"{name}.feedforward_layernorm"),
            UngatedMLP(
                context,
                f"{name}.mlp",
                config.intermediate_size,
                Xielu(context, f"{name}.mlp.act_fn"),
            ),
        )
        for name in (f"layers.{index}" for index in range(config.num_layers))
    ]
