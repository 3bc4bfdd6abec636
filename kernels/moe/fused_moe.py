"""Fused MoE: one layer's routed experts as grouped GEMMs, with no host sync, for CUDA graphs.

A *pair* is a token and one of its top-k experts. One kernel lists each expert's pairs, as vLLM's
moe_align_block_size does. The two GEMMs run over tiles of those lists, so an expert's weights are
read once for many tokens, and not at all if it has none. They are launched for the most tiles that
any routing could need, and spare programs return at once. The last kernel adds up each token's
pairs in a fixed order: there are no atomics, so results repeat.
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
from outrider.kernels.gemm.fp8_split import Activations, prepare_activations
from outrider.kernels.gemm.matrix import Matrix, dequantize
from outrider.kernels.gemm.matvec import ChosenExperts, matvec
from outrider.kernels.gemm.tiles import GemmTiling, multiply_tile, tile_arguments
from outrider.kernels.moe.clamped_swiglu import ClampedSwiGLU, clamped_swiglu
from outrider.kernels.moe.select_experts import Routes
from outrider.kernels.pdl import pdl_options, pdl_trigger, pdl_trigger_and_wait, pdl_wait

_MAX_FEW_TOKENS = 256  # up to here, reading the experts takes longer than multiplying
_BLOCK = 512
_SUM_BLOCK = 256  # what one warp loads at once, so that no sum crosses threads


class Experts(NamedTuple):
    """One rank's experts, whole (EP) or a shard of each (TP), with their rows stacked."""

    gate_up: Matrix  # [num_experts * 2 * intermediate_size, hidden_size]
    down: Matrix  # [num_experts * hidden_size, intermediate_size]
    first: int  # the global id of the first local expert
    activation: str | ClampedSwiGLU = "silu"  # with "relu2", `gate_up` has only the up projection
    down_biases: Tensor | None = None  # [num_experts, hidden_size]
    batch_invariant: bool = False

    def activate(self, gate_up: Tensor, ids: Tensor) -> Tensor:
        """`ids` has the expert of each row."""
        if isinstance(self.activation, ClampedSwiGLU):
            return clamped_swiglu(gate_up, ids, self.first, self.activation)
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
            tokens, choices = pairs = (local_ids == expert).nonzero(as_tuple=True)
            gate_up = F.linear(x[tokens], weights_of(experts.gate_up, expert))
            inner = experts.activate(gate_up, routes.experts[pairs])
            bias = None if experts.down_biases is None else experts.down_biases[expert]
            outputs = F.linear(inner, weights_of(experts.down, expert), bias)
            out.index_add_(0, tokens, outputs * routes.weights[tokens, choices, None])
    return out.to(x.dtype)


@triton.jit(do_not_specialize=["num_tokens", "first_expert"])
def _list_pairs_kernel(
    experts_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    num_tokens: int,
    first_expert: int,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_trigger_and_wait(USE_PDL)
    expert, count = tl.program_id(0), 0
    for start in range(0, num_tokens * TOP_K, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        chosen = tl.load(experts_ptr + pairs, pairs < num_tokens * TOP_K, other=-1)
        is_own = chosen == first_expert + expert
        places = count + tl.cumsum(is_own.to(tl.int32)) - 1
        tl.store(lists_ptr + expert * num_tokens + places, pairs, is_own)
        count += tl.sum(is_own.to(tl.int32))
    tl.store(counts_ptr + expert, count)


@triton.jit(do_not_specialize=["num_tokens"])
def _grouped_gemm_kernel(
    out_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    num_tokens: int,
    PAIRS_PER_ROW: tl.constexpr,  # pairs that share a row of x
    NUM_OUTPUTS: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    ENCODING: tl.constexpr,
    IS_GATED: tl.constexpr,
    NUM_TERMS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    SCALE_STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    pdl_trigger(USE_PDL)
    NUM_OUTPUT_TILES: tl.constexpr = (NUM_OUTPUTS + BLOCK_OUTPUTS - 1) // BLOCK_OUTPUTS
    tile, output_tile = tl.program_id(0) // NUM_OUTPUT_TILES, tl.program_id(0) % NUM_OUTPUT_TILES
    experts = tl.arange(0, BLOCK_EXPERTS)
    num_tiles = tl.cdiv(tl.load(counts_ptr + experts, experts < NUM_EXPERTS, other=0), BLOCK_TOKENS)
    is_earlier = tl.cumsum(num_tiles) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= NUM_EXPERTS:
        return

    tile -= tl.sum(tl.where(is_earlier, num_tiles, 0))
    places, count = tile * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS), tl.load(counts_ptr + expert)
    pairs = tl.load(lists_ptr + expert * num_tokens + places, places < count, 0).to(tl.int64)
    outputs = output_tile * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    first_row = expert.to(tl.int64) * (2 * NUM_OUTPUTS if IS_GATED else NUM_OUTPUTS)
    out = multiply_tile(
        x_ptr, x_scales_ptr, tl.where(places < count, pairs // PAIRS_PER_ROW, -1),
        weight_ptr, scales_ptr, zeros_ptr, row_scales_ptr,
        first_row + tl.minimum(outputs, NUM_OUTPUTS - 1),
        NUM_OUTPUTS, NUM_INPUTS, SCALE_BLOCK, ENCODING, IS_GATED, NUM_TERMS, BLOCK_INPUTS,
        SCALE_STAGES, out_ptr.dtype.element_ty,
    )  # fmt: skip
    inside = (places < count)[:, None] & (outputs < NUM_OUTPUTS)[None, :]
    tl.store(out_ptr + pairs[:, None] * NUM_OUTPUTS + outputs[None, :], out, inside)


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


def _tiling(x: Activations, is_few: bool) -> GemmTiling:
    """Picks between two tilings at most, so that the steps at start-up compile them all."""
    if x.scales is not None:
        return GemmTiling(64, 128, 128, 4, 4)
    return GemmTiling(16, 64, 256, 4, 4) if is_few else GemmTiling(128, 128, 128, 3, 8)


def _grouped_gemm(
    x: Tensor,  # a row for each token, or for each pair
    weight: Matrix,
    is_gated: bool,
    lists: Tensor,  # [num_experts, num_tokens] int32
    counts: Tensor,  # [num_experts] int32
    top_k: int,
    batch_invariant: bool,
) -> Tensor:
    """Multiplies each pair by its expert's weights: [num_tokens * top_k, num_outputs]."""
    num_experts, num_tokens = lists.shape
    num_pairs, num_outputs = num_tokens * top_k, weight.shape[0] // num_experts // (1 + is_gated)
    # With quantized weights the two ways round differently. In 16 bits, they give the same bits.
    is_few = num_tokens <= _MAX_FEW_TOKENS or (batch_invariant and not isinstance(weight, Tensor))
    activations = prepare_activations(x, weight, 2 if is_few else 1)
    arguments = tile_arguments(activations, weight, is_gated, _tiling(activations, is_few))
    block_tokens, block_outputs = arguments["BLOCK_TOKENS"], arguments["BLOCK_OUTPUTS"]
    # Each expert in use may leave one tile partly empty.
    max_tiles = min(num_experts + num_pairs // block_tokens, num_pairs)
    max_tiles = min(max_tiles, num_experts * triton.cdiv(num_tokens, block_tokens))
    out = x.new_empty(num_pairs, num_outputs)
    _grouped_gemm_kernel[(max_tiles * triton.cdiv(num_outputs, block_outputs),)](
        out,
        lists,
        counts,
        num_tokens,
        num_pairs // len(x),
        num_outputs,
        num_experts,
        triton.next_power_of_2(num_experts),
        **arguments,
        **pdl_options(x),
    )
    return out


def _expert_outputs(x: Tensor, routes: Routes, experts: Experts, num_experts: int) -> Tensor:
    """Each pair's unweighted output: [num_tokens * top_k, hidden_size]."""
    (num_tokens, top_k), ids = routes.experts.shape, routes.experts.flatten()
    is_fused = experts.activation == "silu"
    is_packed = any(isinstance(matrix, FourBitMatrix) for matrix in (experts.gate_up, experts.down))
    if num_tokens == 1 and not (is_packed or experts.batch_invariant):
        # No expert has two pairs, so there is nothing to list.
        chosen = ChosenExperts(ids, range(experts.first, experts.first + num_experts))
        inner = matvec(x, experts.gate_up, is_fused, chosen=chosen)
        inner = inner if is_fused else experts.activate(inner, ids)
        return matvec(inner, experts.down, chosen=chosen._replace(has_row_each=True))
    # A token's experts differ, so no list is longer than this.
    lists = routes.experts.new_empty(num_experts, num_tokens)
    counts = routes.experts.new_empty(num_experts)
    _list_pairs_kernel[(num_experts,)](
        routes.experts, lists, counts, num_tokens, experts.first, top_k, _BLOCK, **pdl_options(x)
    )
    grouping = (lists, counts, top_k, experts.batch_invariant)
    inner = _grouped_gemm(x, experts.gate_up, is_fused, *grouping)
    inner = inner if is_fused else experts.activate(inner, ids)
    return _grouped_gemm(inner, experts.down, False, *grouping)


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
