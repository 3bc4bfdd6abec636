"""The mixture of experts (MoE): a router picks a few small MLPs for each token.

With expert parallelism (EP) the MLP's ranks form `ep_size` groups. Each group holds a range of the
experts, and shards those over its ranks. Every rank sees every token, so one all-reduce ends the
layer, as it does a dense one, and no exchange has a size that depends on the routing.
"""

import torch
from torch import Tensor

from outrider.kernels.gemm.fp8_gemm import scaled_mm
from outrider.kernels.gemm.fp8_weights import concat_rows
from outrider.kernels.moe.fused_moe import Experts, fused_moe
from outrider.kernels.moe.select_experts import Routes, select_experts
from outrider.workers.distributed.groups import even_shard
from outrider.workers.layers.linear import replicated_linear
from outrider.workers.layers.load_context import LoadContext
from outrider.workers.layers.mlp import FeedForward, GatedMLP, UngatedMLP
from outrider.workers.weights.source import ALL


class MoE(FeedForward):
    def __init__(self, context: LoadContext, name: str, shared: str = "shared_experts") -> None:
        super().__init__(context)
        assert context.config.moe
        self.config = config = context.config.moe
        read, size = context.weights.read, config.num_experts
        hidden_size = context.config.hidden_size
        self.router = read(f"{name}.gate.weight", (size, hidden_size))
        if config.has_shared_gate:  # one more row of the router, to save a product
            shared_gate = read(f"{name}.{shared}_gate.weight", (1, hidden_size))
            self.router = torch.cat([self.router, shared_gate])
        self.bias = None
        if config.is_biased_sigmoid:
            self.bias = read(f"{name}.gate.e_score_correction_bias", (size,), dtype=torch.float32)
        is_gated, shared = context.config.has_gated_mlp, f"{name}.{shared}"
        experts = [f"{name}.experts.{number}" for number in range(size)]
        self.shared = None
        if self._is_like_an_expert(context, shared, experts[0]):
            experts.append(shared)  # which saves its own two products
        elif config.shared_intermediate_size:
            mlp = GatedMLP if is_gated else UngatedMLP
            self.shared = mlp(context, shared, config.shared_intermediate_size)
        self.latent_projs = None
        if latent_size := config.latent_size:
            self.latent_projs = (
                replicated_linear(context, f"{name}.fc1_latent_proj", hidden_size, latent_size),
                replicated_linear(context, f"{name}.fc2_latent_proj", latent_size),
            )
        if context.ep_size > 1:  # other ranks read some of these
            context.weights.skip(f"{name}.experts.")
            context.weights.skip(f"{shared}.")
        self.experts = self._read_experts(context, experts, is_gated)

    def route(self, x: Tensor) -> Routes:
        # In float32: with 16-bit logits, experts would often tie.
        logits = scaled_mm(x, self.router, False, torch.float32)
        return select_experts(logits, self.bias, self.config)

    def partial_output(self, x: Tensor) -> Tensor:
        shared = self.shared.partial_output(x) if self.shared else None
        routes = self.route(x)
        if shared is not None and self.config.has_shared_gate:
            shared *= routes.weights[:, -1:]
        if not self.latent_projs:
            return fused_moe(x, routes, self.experts, shared)
        to_latent, from_latent = self.latent_projs
        out = from_latent(fused_moe(to_latent(x), routes, self.experts, None))
        return out if shared is None else out.add_(shared)

    def _is_like_an_expert(self, context: LoadContext, shared: str, routed: str) -> bool:
        """Whether the shared expert has a route, and the size and format of the routed ones."""
        config, scale_name = self.config, context.weights.scale_name
        formats = {bool(scale_name(f"{expert}.down_proj")) for expert in (shared, routed)}
        has_size = config.shared_intermediate_size == config.intermediate_size
        return config.has_shared_gate and has_size and len(formats) == 1

    def _read_experts(self, context: LoadContext, experts: list[str], is_gated: bool) -> Experts:
        config, dtype = self.config, context.weights.dtype
        moe_tp_size = self.group.size // context.ep_size
        ep_rank, moe_tp_rank = divmod(self.group.rank, moe_tp_size)
        local = even_shard(len(experts), ep_rank, context.ep_size)
        inner = even_shard(config.intermediate_size, moe_tp_rank, moe_tp_size)
        shape = (config.intermediate_size, config.latent_size or context.config.hidden_size)
        names = experts[local]
        projections = ("gate_proj", "up_proj") if is_gated else ("up_proj",)
        layers = [f"{expert}.{layer}" for expert in names for layer in projections]
        gate_up = concat_rows([context.read_matrix(layer, shape, inner) for layer in layers], dtype)
        downs = [
            context.read_matrix(f"{expert}.down_proj", shape[::-1], ALL, inner) for expert in names
        ]
        return Experts(gate_up, concat_rows(downs, dtype), local.start, is_gated)
