"""Fused MoE: one layer's routed experts as grouped GEMMs, with no host sync, for CUDA graphs.

A *pair* is a token and one of its top-k experts. Two GEMMs give each pair's output, and the last
kernel adds up each token's pairs in a fixed order: there are no atomics, so results repeat.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.activation import gelu_mul, silu_mul, squared_relu
from outrider.kernels.dispatch import Op
from outrider.kernels.gemm.four_bit_weights import FourBitMatrix
from outrider.kernels.gemm.matrix import Matrix, dequantize
from outrider.kernels.gemm.matvec import ChosenExperts, matvec
from outrider.kernels.moe.clamped_swiglu import ClampedSwiGLU
from outrider.kernels.moe.grouped_gemm import group_pairs, grouped_gemm
from outrider.kernels.moe.select_experts import Routes
from outrider.kernels.pdl import pdl_options, pdl_trigger, pdl_wait

_SUM_BLOCK = 256  # what one warp loads at once, so that no sum crosses threads


class Experts(NamedTuple):
    """One rank's experts, whole (EP) or a shard of each (TP), with their rows stacked."""

    gate_up: Matrix  # [num_experts * 2 * intermediate_size, hidden_size]
    down: Matrix  # [num_experts * hidden_size, intermediate_size]
    first: int  # the global id of the first local expert
    activation: str | ClampedSwiGLU = "silu"  # with "relu2", `gate_up` has only the up projection
    down_biases: Tensor | None = None  # [num_experts, hidden_size]
    batch_invariant: bool = False

    def activate(self, gate_up: Tensor) -> Tensor:
        if self.activation == "relu2":
            return squared_relu(gate_up)
        return (gelu_mul if self.activation == "gelu" else silu_mul)(gate_up)


def _fused_moe_torch(
    x: Tensor,  # [num_tokens, hidden_size]
    routes: Routes,
    experts: Experts,
    shared: Tensor | None,  # [num_tokens, hidden_size]
) -> Tensor:
    """Adds the weighted outputs of each token's local experts to the shared expert's output."""
    num_experts = experts.down.shape[0] // x.shape[1]

    def weights_of(matrix: Matrix, expert: int) -> Tensor:
        num_rows = matrix.shape[0] // num_experts
        return dequantize(matrix[expert * num_rows : (expert + 1) * num_rows], x.dtype)

    out = torch.zeros(x.shape) if shared is None else shared.to(torch.float32, copy=True)
    local_ids = routes.experts - experts.first
    for expert in local_ids.unique().tolist():
        if 0 <= expert < num_experts:
            tokens, choices = (local_ids == expert).nonzero(as_tuple=True)
            gate_up = F.linear(x[tokens], weights_of(experts.gate_up, expert))
            if isinstance(experts.activation, ClampedSwiGLU):
                inner = experts.activation.apply(gate_up, expert)
            else:
                inner = experts.activate(gate_up)
            bias = None if experts.down_biases is None else experts.down_biases[expert]
            outputs = F.linear(inner, weights_of(experts.down, expert), bias)
            out.index_add_(0, tokens, outputs * routes.weights[tokens, choices, None])
    return out.to(x.dtype)


@triton.jit(do_not_specialize=["first_expert"])
def _sum_pairs_kernel(
    outputs_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    out_ptr: tl.tensor,
    first_expert: int,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_trigger(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    choices = tl.arange(0, triton.next_power_of_2(TOP_K))[:, None]
    pairs, exists = token * TOP_K + choices, choices < TOP_K
    # The GEMMs have waited for the routes.
    experts = tl.load(experts_ptr + pairs, exists, other=-1) - first_expert
    weights = tl.load(weights_ptr + pairs, exists, other=0.0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < HIDDEN_SIZE
    pdl_wait(USE_PDL)

    # The pairs of another rank's experts were never written.
    is_written = (experts >= 0) & (experts < NUM_EXPERTS) & inside[None, :]
    outputs = tl.load(outputs_ptr + pairs * HIDDEN_SIZE + columns[None, :], is_written, other=0.0)
    if biases_ptr is not None:
        biases = tl.load(biases_ptr + experts * HIDDEN_SIZE + columns[None, :], is_written, 0.0)
        outputs = outputs.to(tl.float32) + biases
    total = tl.sum(outputs * weights, 0)
    if shared_ptr is not None:
        total += tl.load(shared_ptr + token * HIDDEN_SIZE + columns, inside)
    tl.store(out_ptr + token * HIDDEN_SIZE + columns, total, inside)


def _expert_outputs(x: Tensor, routes: Routes, experts: Experts, num_experts: int) -> Tensor:
    """Each pair's unweighted output: [num_tokens * top_k, hidden_size]."""
    local = range(experts.first, experts.first + num_experts)
    clamped = experts.activation if isinstance(experts.activation, ClampedSwiGLU) else None
    is_fused = clamped is not None or experts.activation == "silu"
    is_packed = any(isinstance(matrix, FourBitMatrix) for matrix in (experts.gate_up, experts.down))
    if len(x) == 1 and not (is_packed or clamped or experts.batch_invariant):
        chosen = ChosenExperts(routes.experts[0], local)
        inner = matvec(x, experts.gate_up, is_fused, chosen=chosen)
        inner = inner if is_fused else experts.activate(inner)
        return matvec(inner, experts.down, chosen=chosen._replace(has_row_each=True))
    groups = group_pairs(routes.experts, local)
    inner = grouped_gemm(x, experts.gate_up, groups, experts.batch_invariant, is_fused, clamped)
    inner = inner if is_fused else experts.activate(inner)
    return grouped_gemm(inner, experts.down, groups, experts.batch_invariant)


def _fused_moe_triton(x: Tensor, routes: Routes, experts: Experts, shared: Tensor | None) -> Tensor:
    (num_tokens, hidden_size), top_k = x.shape, routes.experts.shape[1]
    num_experts = experts.down.shape[0] // hidden_size
    outputs = _expert_outputs(x, routes, experts, num_experts)
    out = torch.empty_like(x)
    _sum_pairs_kernel[(num_tokens, triton.cdiv(hidden_size, _SUM_BLOCK))](
        outputs,
        *routes,
        experts.down_biases,
        shared,
        out,
        experts.first,
        num_experts,
        top_k,
        hidden_size,
        _SUM_BLOCK,
        num_warps=1,
        **pdl_options(x),
    )
    return out


fused_moe = Op(_fused_moe_triton, _fused_moe_torch)
