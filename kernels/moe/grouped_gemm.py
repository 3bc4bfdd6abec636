"""Grouped GEMM: each *pair* of a token and an expert, times that expert's weights.

One kernel lists each expert's pairs, as vLLM's moe_align_block_size does. The GEMM runs over tiles
of those lists, so an expert's weights are read once for many tokens, and not at all if it has none.
It is launched for the most tiles that any routing could need, and spare programs return at once.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.activation import silu_and_mul
from outrider.kernels.dispatch import has_large_shared_memory
from outrider.kernels.gemm.four_bit_weights import FourBitMatrix
from outrider.kernels.gemm.fp8_split import Activations, prepare_activations
from outrider.kernels.gemm.matrix import Matrix
from outrider.kernels.gemm.tiles import GemmTiling, multiply_tile, tile_arguments
from outrider.kernels.moe.clamped_swiglu import ClampedSwiGLU, clamped_swiglu
from outrider.kernels.pdl import pdl_options, pdl_trigger, pdl_trigger_and_wait, pdl_wait

_MAX_FEW_TOKENS = 256  # up to here, reading the experts takes longer than multiplying


class PairGroups(NamedTuple):
    experts: Tensor  # [num_tokens, top_k] int32
    local: range  # this rank's experts
    # A single token needs neither, since no expert has two of its pairs.
    lists: Tensor | None = None  # [num_local_experts, num_tokens] int32
    counts: Tensor | None = None  # [num_local_experts] int32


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
    choices = tl.arange(0, triton.next_power_of_2(TOP_K))[None, :]
    for start in range(0, num_tokens, BLOCK):
        tokens = (start + tl.arange(0, BLOCK))[:, None]
        pairs, exists = tokens * TOP_K + choices, (tokens < num_tokens) & (choices < TOP_K)
        is_own = tl.load(experts_ptr + pairs, exists, other=-1) == first_expert + expert
        own = tl.max(tl.where(is_own, pairs, -1), 1)  # a token has one at most
        is_listed = (own >= 0).to(tl.int32)
        tl.store(lists_ptr + expert * num_tokens + count + tl.cumsum(is_listed) - 1, own, own >= 0)
        count += tl.sum(is_listed)
    tl.store(counts_ptr + expert, count)


def group_pairs(experts: Tensor, local: range) -> PairGroups:
    num_tokens, top_k = experts.shape
    if num_tokens == 1:
        return PairGroups(experts, local)
    # A token's experts differ, so no list is longer than this.
    lists, counts = experts.new_empty(len(local), num_tokens), experts.new_empty(len(local))
    block = (1024 if num_tokens <= _MAX_FEW_TOKENS else 8192) // triton.next_power_of_2(top_k)
    _list_pairs_kernel[(len(local),)](
        experts, lists, counts, num_tokens, local.start, top_k, block, **pdl_options(experts)
    )
    return PairGroups(experts, local, lists, counts)


@triton.jit(do_not_specialize=["num_tokens", "first_expert"])
def _grouped_gemm_kernel(
    out_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    alpha: float,
    limit: float,
    num_tokens: int,
    first_expert: int,
    PAIRS_PER_ROW: tl.constexpr,  # pairs that share a row of x
    NUM_OUTPUTS: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    MAX_HALVINGS: tl.constexpr,
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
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
    NUM_SPLITS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    pdl_trigger(USE_PDL)
    NUM_OUTPUT_TILES: tl.constexpr = (NUM_OUTPUTS + BLOCK_OUTPUTS - 1) // BLOCK_OUTPUTS
    tile, output_tile = tl.program_id(0) // NUM_OUTPUT_TILES, tl.program_id(0) % NUM_OUTPUT_TILES
    if lists_ptr is None:
        expert = tl.load(experts_ptr + tile) - first_expert
    else:
        experts = tl.arange(0, triton.next_power_of_2(NUM_EXPERTS))
        counts = tl.load(counts_ptr + experts, experts < NUM_EXPERTS, other=0)
        num_tiles = tl.cdiv(counts, BLOCK_TOKENS)
        is_earlier = tl.cumsum(num_tiles) <= tile
        expert = tl.sum(is_earlier.to(tl.int32))
    if (expert < 0) | (expert >= NUM_EXPERTS):
        return
    count = 1  # of this tile's pairs, and of its expert's later ones
    if lists_ptr is not None:
        first = (tile - tl.sum(tl.where(is_earlier, num_tiles, 0))) * BLOCK_TOKENS
        count = tl.load(counts_ptr + expert) - first

    outputs = output_tile * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    rows = expert.to(tl.int64) * (2 * NUM_OUTPUTS if IS_GATED else NUM_OUTPUTS)
    rows += tl.minimum(outputs, NUM_OUTPUTS - 1)
    # An expert's last tile is half empty on average, so it may run at a smaller size.
    halvings = 0
    for each in tl.static_range(1, MAX_HALVINGS + 1):
        halvings += (count <= BLOCK_TOKENS >> each).to(tl.int32)
    for each in tl.static_range(MAX_HALVINGS + 1):
        if halvings == each:
            places = tl.arange(0, BLOCK_TOKENS >> each)
            exists, pairs = places < count, (tile + places).to(tl.int64)
            if lists_ptr is not None:
                list_ptr = lists_ptr + expert * num_tokens + first
                pairs = tl.load(list_ptr + places, exists, 0).to(tl.int64)
            out, ups = multiply_tile(
                x_ptr, x_scales_ptr, tl.where(exists, pairs // PAIRS_PER_ROW, -1),
                weight_ptr, scales_ptr, row_scales_ptr, rows,
                NUM_OUTPUTS, NUM_INPUTS, SCALE_BLOCK, ENCODING, IS_GATED, NUM_TERMS, BLOCK_INPUTS,
                SCALE_STAGES, NUM_SPLITS,
            )  # fmt: skip
            if biases_ptr is not None:
                biases = biases_ptr + rows[None, :]
                ups += tl.load(biases + NUM_OUTPUTS)
                out = clamped_swiglu(out + tl.load(biases), ups, alpha, limit)
            elif IS_GATED:  # rounded first, as in `linear` and in transformers
                dtype = out_ptr.dtype.element_ty
                out = silu_and_mul(out.to(dtype), ups.to(dtype))
            inside = exists[:, None] & (outputs < NUM_OUTPUTS)[None, :]
            tl.store(out_ptr + pairs[:, None] * NUM_OUTPUTS + outputs[None, :], out, inside)


def _tiling(x: Activations, is_few: bool) -> GemmTiling:
    """Picks between two tilings at most, so that the steps at start-up compile them all."""
    if x.scales is not None:
        return GemmTiling(64, 128, 128, 4, 4)
    if is_few:
        return GemmTiling(16, 64, 256, 4, 4)
    if x.values.itemsize == 2 and has_large_shared_memory(x.values.device):
        return GemmTiling(128, 256, 128, 4, 8, max_halvings=2)
    return GemmTiling(128, 128, 128, 3, 8)


def _four_bit_tiling(
    x: Tensor, num_tokens: int, is_gated: bool, batch_invariant: bool
) -> GemmTiling:
    """Tuned on an H100, in whole steps of gpt-oss."""
    if num_tokens == 1:
        is_split = not (is_gated or batch_invariant)
        return GemmTiling(8, 32, 512, 4, 4, 2) if is_split else GemmTiling(16, 64, 512, 4, 4)
    if num_tokens <= _MAX_FEW_TOKENS:
        return GemmTiling(16, 64, 512, 3, 4)
    if x.dtype == torch.bfloat16 and has_large_shared_memory(x.device):
        return GemmTiling(128, 128 if is_gated else 64, 256, 3, 4, max_halvings=2)
    return GemmTiling(64, 64, 256, 3, 4)


def grouped_gemm(
    x: Tensor,  # a row for each token, or for each pair
    weight: Matrix,
    groups: PairGroups,
    batch_invariant: bool,
    is_gated: bool = False,
    clamped: ClampedSwiGLU | None = None,  # in place of SwiGLU
) -> Tensor:
    """Returns [num_tokens * top_k, num_outputs], with only local experts' pairs written."""
    num_experts, num_tokens, num_pairs = (
        len(groups.local),
        len(groups.experts),
        groups.experts.numel(),
    )
    num_outputs = weight.shape[0] // num_experts // (1 + is_gated)
    if isinstance(weight, FourBitMatrix):
        activations = Activations(x)
        tiling = _four_bit_tiling(x, num_tokens, is_gated, batch_invariant)
    else:
        # With FP8 weights the two ways round differently. In 16 bits, they give the same bits.
        is_few = num_tokens <= _MAX_FEW_TOKENS or (
            batch_invariant and not isinstance(weight, Tensor)
        )
        activations = prepare_activations(x, weight, 2 if is_few else 1)
        tiling = _tiling(activations, is_few)
    arguments = tile_arguments(activations, weight, is_gated, tiling)
    block_tokens, block_outputs = arguments["BLOCK_TOKENS"], arguments["BLOCK_OUTPUTS"]
    max_tiles = num_pairs
    if groups.lists is not None:  # each expert in use may leave one tile partly empty
        max_tiles = min(num_experts + num_pairs // block_tokens, num_pairs)
        max_tiles = min(max_tiles, num_experts * triton.cdiv(num_tokens, block_tokens))
    out = x.new_empty(num_pairs, num_outputs)
    _grouped_gemm_kernel[(max_tiles * triton.cdiv(num_outputs, block_outputs),)](
        out,
        groups.experts,
        groups.lists,
        groups.counts,
        *(clamped or (None, 0.0, 0.0)),
        num_tokens,
        groups.local.start,
        num_pairs // len(x),
        num_outputs,
        num_experts,
        0 if batch_invariant else tiling.max_halvings,
        **arguments,
        **pdl_options(x),
    )
    return out
