"""The layers that all block drafters share. They run once over a *block*: a root, then mask tokens.

The drafter's KV for a committed token is not computed by its layers. Every layer projects it
straight from the target's features, which are called the *context*. A block's slots attend to that
and to each other. Their own KV goes in the slots from the root's on, and is overwritten later.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from outrider.configs.speculative.block_config import BlockConfig, DFlash2Config
from outrider.workers.batch.forward_batch import ForwardBatch
from outrider.workers.layers.attention import GroupedQueryAttention
from outrider.workers.layers.linear import replicated_linear
from outrider.workers.layers.load_context import LoadContext
from outrider.workers.layers.mlp import GatedMLP
from outrider.workers.layers.norm import RMSNorm
from outrider.workers.layers.rotary import rotary_table


class DynamicConv:
    """DFlash 2's two causal convolutions along a block, before a sublayer and after it.

    Each tap is a weight for its channel, plus one for its group that depends on the input.
    """

    def __init__(
        self, context: LoadContext, name: str, config: DFlash2Config, block_size: int
    ) -> None:
        size, width = context.config.hidden_size, config.conv_kernel_size
        num_groups, self._block_size = size // config.conv_group_size, block_size
        base = context.read(f"{name}.base_kernel", (2, width, size))
        self._base = base.view(2, width, num_groups, -1)
        num_outputs = 2 * width * num_groups
        self._project = replicated_linear(context, f"{name}.kernel_projection", size, num_outputs)

    def taps(self, x: Tensor) -> tuple[Tensor, ...]:
        """For before and after: [num_rows, block_size, width, num_groups, group_size] each."""
        dynamic = self._project(x).view(-1, self._block_size, *self._base.shape[:3], 1)
        return (dynamic + self._base).unbind(2)

    @staticmethod
    def convolve(x: Tensor, taps: Tensor) -> Tensor:
        blocks = x.view_as(taps[:, :, 0])
        out = blocks * taps[:, :, 0]
        for age in range(1, min(taps.shape[1:3])):
            out[:, age:].addcmul_(blocks[:, :-age], taps[:, age:, age])
        return out.view_as(x)


@dataclass(frozen=True)
class BlockLayer:
    input_norm: RMSNorm
    attention: GroupedQueryAttention
    mlp_norm: RMSNorm
    mlp: GatedMLP
    convs: tuple[DynamicConv, ...]  # around attention and around the MLP, or none


class Backbone:
    def __init__(self, context: LoadContext, config: BlockConfig, num_positions: int) -> None:
        model, weights = context.config, context.weights
        self._fc = replicated_linear(context, "fc", len(config.aux_layers) * model.hidden_size)
        self._context_norm, self.norm = RMSNorm(context, "hidden_norm"), RMSNorm(context, "norm")
        cos_sin = rotary_table(model, num_positions, weights.device)
        self.layers = [_layer(context, config, index, cos_sin) for index in range(model.num_layers)]

    def store_context(self, features: Tensor, entries: ForwardBatch, kv: Tensor) -> None:
        context = self._project(features)
        for layer, own in zip(self.layers, kv, strict=True):
            layer.attention.store(context, entries, own)

    def __call__(
        self,
        features: Tensor,  # [num_entries, num_aux_layers * hidden_size]
        entries: ForwardBatch,
        x: Tensor,  # [num_rows * block_size, hidden_size]: the blocks' embeddings
        blocks: ForwardBatch,
        kv: Tensor,
    ) -> Tensor:
        """Stores the new context, and returns the blocks' normed hidden states."""
        context, residual = self._project(features), None
        for layer, own in zip(self.layers, kv, strict=True):
            attention, convs = layer.attention, iter(layer.convs)
            x, residual = layer.input_norm(x, residual)
            x, after = _before(next(convs, None), x)
            # One product for both. The context is stored first, as its padding is under the block.
            projected = attention.project(torch.cat([context, x]))
            attention.store_projected(projected[: len(context)], entries, own)
            queries = attention.store_projected(projected[len(context) :], blocks, own)
            x = _after(attention.attend(queries, blocks.parts, own), after)
            x, residual = layer.mlp_norm(x, residual)
            x, after = _before(next(convs, None), x)
            x = _after(layer.mlp(x), after)
        return self.norm(x, residual)[0]

    def _project(self, features: Tensor) -> Tensor:
        return self._context_norm(self._fc(features))[0]


def _before(conv: DynamicConv | None, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """Returns a sublayer's input, and the taps for its output."""
    if conv is None:
        return x, None
    before, after = conv.taps(x)
    return conv.convolve(x, before), after


def _after(x: Tensor, taps: Tensor | None) -> Tensor:
    return x if taps is None else DynamicConv.convolve(x, taps)


def _layer(context: LoadContext, config: BlockConfig, index: int, cos_sin: Tensor) -> BlockLayer:
    name, model = f"layers.{index}", context.config
    attention = GroupedQueryAttention(context, f"{name}.self_attn", cos_sin, model.windows[index])
    attention.options = attention.options._replace(
        is_causal=config.is_causal[index], has_fixed_window=config.has_fixed_window
    )
    return BlockLayer(
        RMSNorm(context, f"{name}.input_layernorm"),
        attention,
        RMSNorm(context, f"{name}.post_attention_layernorm"),
        GatedMLP(context, f"{name}.mlp", model.intermediate_size),
        tuple(
            DynamicConv(context, f"{name}.{part}_conv", config.dflash_2, config.block_size)
            for part in ("attention", "mlp")
            if config.dflash_2
        ),
    )
