"""Loads one rank's share of a layer's routed experts.

With expert parallelism (EP) the MLP's ranks form `ep_size` groups. Each group holds a range of the
experts, and shards those over its ranks. Every rank sees every token, so one all-reduce ends the
layer, as it does a dense one, and no exchange has a size that depends on the routing.
"""

from collections.abc import Sequence

from outrider.kernels.moe.clamped_swiglu import ClampedSwiGLU
from outrider.kernels.moe.fused_moe import Experts
from outrider.workers.distributed.groups import even_shard
from outrider.workers.layers.load_context import LoadContext, MatrixPart, TensorPart
from outrider.workers.weights.source import ALL


def load_experts(context: LoadContext, names: Sequence[str]) -> Experts:
    model, config, group = context.config, context.config.moe, context.groups.mlp
    assert config
    moe_tp_size = group.size // context.ep_size
    ep_rank, moe_tp_rank = divmod(group.rank, moe_tp_size)
    local = even_shard(len(names), ep_rank, context.ep_size)
    for name in (*names[: local.start], *names[local.stop :]):  # other ranks read these
        context.weights.skip(f"{name}.")

    inner = context.mlp_shard(config.intermediate_size, moe_tp_rank, moe_tp_size)
    shape = (config.intermediate_size, config.latent_size or model.hidden_size)
    projections = ("gate_proj", "up_proj") if model.has_gated_mlp else ("up_proj",)
    ups = [MatrixPart(f"{n}.{layer}", shape, inner) for n in names[local] for layer in projections]
    downs = [MatrixPart(f"{name}.down_proj", shape[::-1], ALL, inner) for name in names[local]]
    gate_up, down = (context.read_matrices(parts).value for parts in (ups, downs))
    experts = Experts(gate_up, down, local.start, model.activation, None, context.batch_invariant)
    if not config.clamped_swiglu:
        return experts

    up_biases, down_biases = (
        context.read_joined([TensorPart(f"{p.layer}.bias", p.shape[:1], p.rows) for p in parts])
        for parts in (ups, downs)
    )
    return experts._replace(
        activation=ClampedSwiGLU(up_biases.view(len(downs), -1), *config.clamped_swiglu),
        # Only one of the ranks that share an expert adds its bias.
        down_biases=None if moe_tp_rank else down_biases.view(len(downs), -1),
    )
