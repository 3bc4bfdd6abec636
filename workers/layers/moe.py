"""The mixture of experts (MoE): a router picks a few small MLPs for each token."""

import torch
from torch import Tensor

from outrider.kernels.gemm.batch_invariant import batch_invariant_linear
from outrider.kernels.gemm.scaled_mm import scaled_mm
from outrider.kernels.moe.fused_moe import fused_moe
from outrider.kernels.moe.select_experts import Routes, select_experts
from outrider.workers.layers.experts import load_experts
from outrider.workers.layers.linear import replicated_linear
from outrider.workers.layers.load_context import LoadContext, TensorPart
from outrider.workers.layers.mlp import FeedForward, GatedMLP, UngatedMLP


class MoE(FeedForward):
    def __init__(
        self, context: LoadContext, name: str, shared: str = "shared_experts", router: str = "gate"
    ) -> None:
        super().__init__(context)
        assert context.config.moe
        self.config = config = context.config.moe
        self._name, self._routed_experts = name, context.routed_experts
        read, size, hidden_size = context.read, config.num_experts, context.config.hidden_size
        rows = [TensorPart(f"{name}.{router}.weight", (size, hidden_size))]
        if config.has_shared_gate:  # one more row of the router, to save a product
            rows.append(TensorPart(f"{name}.{shared}_gate.weight", (1, hidden_size)))
        self.router = context.read_joined(rows)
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
        self.experts = load_experts(context, experts)

    def route(self, x: Tensor) -> Routes:
        return select_experts(self.router_logits(x), self.bias, self.config)

    def router_logits(self, x: Tensor) -> Tensor:
        """In float32: with 16-bit logits, experts would often tie."""
        multiply = batch_invariant_linear if self.experts.batch_invariant else scaled_mm
        return multiply(x, self.router, False, torch.float32)

    def expert_inputs(self, x: Tensor) -> Tensor:
        return self.latent_projs[0](x) if self.latent_projs else x

    def partial_output(self, x: Tensor) -> Tensor:
        shared = self.shared.partial_output(x) if self.shared else None
        routes = self.route(x)
        if self._routed_experts:
            own = routes.experts[self.dp_group.shard(len(x)), : self.config.top_k]
            self._routed_experts.record(self._name, own)
        if shared is not None and self.config.has_shared_gate:
            shared *= routes.weights[:, -1:]
        if not self.latent_projs:
            return fused_moe(self.expert_inputs(x), routes, self.experts, shared)
        out = self.latent_projs[1](fused_moe(self.expert_inputs(x), routes, self.experts, None))
        return out if shared is None else out.add_(shared)

    def _is_like_an_expert(self, context: LoadContext, shared: str, routed: str) -> bool:
        """Whether the shared expert has a route, and the size and format of the routed ones."""
        config, storage_of = self.config, context.weights.storage_of
        formats = {storage_of(f"{expert}.down_proj") for expert in (shared, routed)}
        has_size = config.shared_intermediate_size == config.intermediate_size
        return config.has_shared_gate and has_size and len(formats) == 1
