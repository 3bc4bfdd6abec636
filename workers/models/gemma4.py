"""Gemma 4: Gemma 3's layers with two shapes of attention, and options that its sizes differ in.

The MoE model runs experts beside each MLP. The small models share KV between layers, and add a
second embedding after each layer.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from outrider.configs.errors import ConfigError
from outrider.kernels.moe.select_experts import Routes
from outrider.kernels.norm import add_rms_norm
from outrider.workers.layers.attention import (
    GroupedQueryAttention,
    KVSharingAttention,
    PagedAttention,
)
from outrider.workers.layers.embedding import load_embedding
from outrider.workers.layers.linear import replicated_linear
from outrider.workers.layers.load_context import LoadContext
from outrider.workers.layers.mlp import GatedMLP
from outrider.workers.layers.moe import MoE
from outrider.workers.layers.norm import RMSNorm
from outrider.workers.layers.rotary import rotary_table
from outrider.workers.models.gemma import SandwichLayer, sandwich_layer


class NormedMoE(MoE):
    """It takes the residual, which the router and the experts each norm in their own way."""

    def __init__(self, context: LoadContext, name: str) -> None:
        super().__init__(context, name, router="router.proj")
        size, read = context.config.hidden_size, context.read
        scale = read(f"{name}.router.scale", (size,), dtype=torch.float32)
        self._router_norm_weight = context.parameters.derive(lambda: scale * size**-0.5)
        shape = (self.config.num_experts,)
        self._expert_scales = read(f"{name}.router.per_expert_scale", shape, dtype=torch.float32)
        self._norm = RMSNorm(context, f"{name}.pre_feedforward_layernorm_2")

    def route(self, x: Tensor) -> Routes:
        routes = super().route(add_rms_norm(x, None, self._router_norm_weight, self._norm.eps)[0])
        routes.weights.mul_(self._expert_scales[routes.experts])
        return routes

    def expert_inputs(self, x: Tensor) -> Tensor:
        return self._norm(x)[0]


@dataclass(frozen=True)
class MoELayer(SandwichLayer):
    moe: NormedMoE
    dense_output_norm: RMSNorm
    moe_output_norm: RMSNorm

    def post_mixer(self, mixed: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        x, residual = self.mlp_norm(self.mixer_output_norm(mixed)[0], residual)
        dense, _ = self.dense_output_norm(self.mlp(x))
        routed, _ = self.moe_output_norm(self.moe(residual))
        return self.mlp_output_norm(dense, routed)[0], residual


def layers(
    context: LoadContext,
    num_positions: int,
    kv_owners: dict[bool, PagedAttention] | None = None,  # by whether they have a window
) -> list[SandwichLayer]:
    """An assistant's layers are given `kv_owners`, which are the target's."""
    config, own, owners = context.config, context.config.gemma4, dict(kv_owners or {})
    assert own
    device, built = context.weights.device, []
    pooled = replace(context, has_window_pool=True)  # a pool's layers must all have one shape
    kinds = {bool(w): replace(pooled, config=config.of_layer(w)) for w in config.windows}
    tables = {kind: rotary_table(c.config, num_positions, device) for kind, c in kinds.items()}
    for index, window in enumerate(config.windows):
        name, kind = f"layers.{index}", bool(window)
        arguments = (kinds[kind], f"{name}.self_attn", tables[kind], window)
        mixer: PagedAttention
        if index < config.num_layers - own.num_kv_shared_layers:
            values = "k_proj" if own.full_values_are_keys and not window else "v_proj"
            mixer = owners[kind] = GroupedQueryAttention(*arguments, values_from=values)
            mlp = GatedMLP(context, f"{name}.mlp", config.intermediate_size)
        else:
            mixer = KVSharingAttention(*arguments, owners[kind])
            mlp = GatedMLP(context, f"{name}.mlp", own.kv_shared_intermediate_size)
        layer = sandwich_layer(context, name, mixer, mlp)
        built.append(_with_moe(context, name, layer) if config.moe else layer)
    return built


def _with_moe(context: LoadContext, name: str, layer: SandwichLayer) -> MoELayer:
    dense, routed = (RMSNorm(context, f"{name}.post_feedforward_layernorm_{n}") for n in (1, 2))
    moe = NormedMoE(context, name)
    return MoELayer(**vars(layer), moe=moe, dense_output_norm=dense, moe_output_norm=routed)


class PerLayerEmbeddings:
    """A small embedding of each token for each layer, which that layer's output gates."""

    def __init__(self, context: LoadContext, size: int, vocab_size: int) -> None:
        config, self._size = context.config, size
        if vocab_size < config.vocab_size:
            raise ConfigError("vocab_size_per_layer_input must be vocab_size or more")
        total, hidden_size = config.num_layers * size, config.hidden_size
        self._table = load_embedding(context, vocab_size, "embed_tokens_per_layer", total)
        self._project = replicated_linear(context, "per_layer_model_projection", hidden_size, total)
        self._norm = RMSNorm(context, "per_layer_projection_norm", size)
        self._layers = [
            (
                replicated_linear(context, f"{name}.per_layer_input_gate", hidden_size, size),
                replicated_linear(context, f"{name}.per_layer_projection", size),
                RMSNorm(context, f"{name}.post_per_layer_input_norm"),
            )
            for name in (f"layers.{index}" for index in range(config.num_layers))
        ]

    def __call__(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        """[num_tokens, num_layers, size]"""
        projected = self._project(embedded) * embedded.shape[1] ** -0.5
        normed, _ = self._norm(projected.view(-1, self._size))
        looked_up = self._table(tokens).view_as(normed) * self._size**0.5
        return ((normed + looked_up) * 0.5**0.5).view(len(tokens), -1, self._size)

    def term(self, index: int, hidden: Tensor, embeddings: Tensor) -> Tensor:
        gate, project, norm = self._layers[index]
        return norm(project(F.gelu(gate(hidden), approximate="tanh") * embeddings[:, index]))[0]


class Epilogues:
    """Each layer's output gets any per-layer embedding, and is then scaled, residual and all."""

    def __init__(self, context: LoadContext) -> None:
        own, indices = context.config.gemma4, range(context.config.num_layers)
        assert own
        self._scalars = [context.read(f"layers.{index}.layer_scalar", (1,)) for index in indices]
        size, vocab_size = own.per_layer_embedding_size, own.per_layer_vocab_size
        self._per_layer = PerLayerEmbeddings(context, size, vocab_size) if size else None

    def __call__(self, tokens: Tensor, embedded: Tensor) -> Callable[[int, Tensor], Tensor]:
        per_layer = self._per_layer
        embeddings = per_layer(tokens, embedded) if per_layer else embedded

        def epilogue(index: int, hidden: Tensor) -> Tensor:
            if per_layer:
                hidden = hidden + per_layer.term(index, hidden, embeddings)
            return hidden * self._scalars[index]

        return epilogue
