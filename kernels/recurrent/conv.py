"""The short causal convolution before a recurrence, fused with SiLU and the L2 norm of q and k.

A token is mixed with the few before it. In a tree those are its nearest ancestors. Before the
sequence's first token come the last committed inputs, which are the convolution's state.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.attention.metadata import UNALIGNED, AttentionMetadata
from outrider.kernels.dispatch import Op
from outrider.kernels.pdl import pdl_options, pdl_trigger, pdl_wait
from outrider.kernels.recurrent.state_slots import (
    StateSequence,
    load_sequence,
    slot_arguments,
    state_sequences,
)
from outrider.kernels.speculative.accept import Accepted

_L2_EPS = tl.constexpr(1e-6)
_BLOCK_TOKENS = 16
_COMMIT_CHANNELS = 512


class ConvWeights(NamedTuple):
    """The channels are every head's query, then every head's key, and then the values."""

    taps: Tensor  # [width, num_channels], the oldest token's first
    bias: Tensor | None  # [num_channels]
    key_dim: int
    num_unit_heads: int  # keys that get length 1; their queries get key_dim ** -0.5


def _with_state(x: Tensor, states: Tensor, seq: StateSequence) -> Tensor:
    """The inputs that the state holds, and then `x`."""
    exists = torch.arange(-states.shape[1], 0)[:, None] >= -seq.prefix_length
    return torch.cat([states[seq.slots[0]].where(exists, 0), x])


def _commit_torch(inputs: Tensor, states: Tensor, seq: StateSequence) -> None:
    for count, slot in seq.destinations(len(inputs) - states.shape[1]):
        states[slot] = inputs[count : count + states.shape[1]]


def _causal_conv_torch(
    x: Tensor,  # [num_tokens, num_channels], with any token stride
    weights: ConvWeights,
    states: Tensor,  # [num_slots, width - 1, num_channels]
    metadata: AttentionMetadata,
    saved: Tensor | None,  # [num_nodes, num_channels]
    out: Tensor,  # [num_tokens, num_channels]
) -> None:
    """Commits the tokens. Given `saved`, it copies them there instead, for `commit_conv`."""
    width = len(weights.taps)
    for seq in state_sequences(metadata):
        tokens = slice(seq.start, seq.start + seq.num_tokens)
        inputs = _with_state(x[tokens], states, seq)
        if saved is None:
            windows = inputs.unfold(0, width, 1).mT  # [count, width, num_channels]
            _commit_torch(inputs, states, seq)
        else:
            assert metadata.ancestors is not None
            is_seen = metadata.ancestors[tokens, None] >> torch.arange(seq.num_tokens) & 1
            indices = F.pad(is_seen, (width - 1, 0), value=1) * torch.arange(len(inputs))
            windows, saved[tokens] = inputs[indices.topk(width).values.flip(1)], x[tokens]
        mixed = (windows.float() * weights.taps).sum(1)
        mixed = F.silu(mixed if weights.bias is None else mixed + weights.bias)
        heads = mixed[:, : 2 * weights.num_unit_heads * weights.key_dim]
        heads = heads.view(seq.num_tokens, 2, weights.num_unit_heads, weights.key_dim)
        heads *= (heads.square().sum(-1, keepdim=True) + _L2_EPS.value).rsqrt()
        heads[:, 0] *= weights.key_dim**-0.5
        out[tokens] = mixed


@triton.jit
def _load_inputs(sources: tl.tuple, indices: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """The inputs at `indices` of the sequence. Negative ones are in the state, or are zeros."""
    x_ptrs, x_stride, state_end_ptrs, state_stride, prefix_length = sources
    new = tl.load(x_ptrs + indices.to(tl.int64) * x_stride, inside & (indices >= 0), other=0.0)
    is_old = (indices < 0) & (indices >= -prefix_length)
    old = tl.load(state_end_ptrs + indices * state_stride, inside & is_old, other=0.0)
    return tl.where(indices >= 0, new, old)


@triton.jit
def _commit_inputs(
    sources: tl.tuple,
    path_ptr: tl.tensor,  # the tokens to commit; None for the first `count`
    count: tl.tensor,
    prefix_length: tl.tensor,
    slots_ptr: tl.tensor,
    state_ptrs: tl.tensor,  # [1, channels] of slot 0
    inside: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    NUM_KEPT: tl.constexpr,
    NUM_CHANNELS: tl.constexpr,
) -> None:
    kept = tl.arange(0, triton.next_power_of_2(NUM_KEPT))[:, None]
    last_page = (prefix_length + count) // PAGE_SIZE
    for page in range(prefix_length // PAGE_SIZE + 1, last_page + 2):
        is_live = page > last_page  # last, because the snapshots may read it
        slot = tl.load(slots_ptr + tl.where(is_live, 0, page)).to(tl.int64)
        if slot != 0:
            indices = tl.where(is_live, count, page * PAGE_SIZE - prefix_length) - NUM_KEPT + kept
            if path_ptr is not None:
                nodes = tl.load(path_ptr + indices, (indices >= 0) & (kept < NUM_KEPT), other=0)
                indices = tl.where(indices >= 0, nodes, indices)
            window = _load_inputs(sources, indices, inside & (kept < NUM_KEPT))
            tl.debug_barrier()  # every warp has read the old state
            offsets = (slot * NUM_KEPT + kept) * NUM_CHANNELS
            tl.store(state_ptrs + offsets, window, inside & (kept < NUM_KEPT))


@triton.jit(do_not_specialize=UNALIGNED)
def _causal_conv_kernel(
    x_ptr: tl.tensor,
    x_stride: int,
    taps_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    states_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    out_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    prefix_lengths_ptr: tl.tensor,
    max_pages: int,
    ancestors_ptr: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    NUM_CHANNELS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    NUM_UNIT_HEADS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_trigger(USE_PDL)
    head, first_token = tl.program_id(0), tl.program_id(1) * BLOCK_TOKENS
    start, count, prefix_length, slots_ptr = load_sequence(
        tl.program_id(2), pages_ptr, rows_ptr, cu_seqlens_ptr, prefix_lengths_ptr, max_pages
    )
    dims = tl.arange(0, triton.next_power_of_2(KEY_DIM))[None, :]
    channels, tokens = head * KEY_DIM + dims, first_token + tl.arange(0, BLOCK_TOKENS)[:, None]
    is_channel = (dims < KEY_DIM) & (channels < NUM_CHANNELS)
    inside, offsets = is_channel & (tokens < count), (start + tokens) * NUM_CHANNELS + channels
    state_end = (tl.load(slots_ptr).to(tl.int64) + 1) * ((WIDTH - 1) * NUM_CHANNELS)
    x_ptrs, state_ptrs = x_ptr + start * x_stride + channels, states_ptr + channels
    sources = (x_ptrs, x_stride, state_ptrs + state_end, NUM_CHANNELS, prefix_length)

    mixed, indices = tl.zeros(inside.shape, tl.float32), tokens
    taps: tl.tuple = ()
    if bias_ptr is not None:
        mixed += tl.load(bias_ptr + channels, is_channel, other=0.0)
    for age in tl.static_range(WIDTH):
        tap_ptrs = taps_ptr + (WIDTH - 1 - age) * NUM_CHANNELS + channels
        taps += (tl.load(tap_ptrs, is_channel, other=0.0),)
    pdl_wait(USE_PDL)  # the slots are older than this forward pass
    if first_token >= count:
        return

    for age in tl.static_range(WIDTH):
        x = _load_inputs(sources, indices, inside)
        mixed += x.to(tl.float32) * taps[age]
        if saved_ptr is None:
            indices -= 1
        else:
            if age == 0:
                tl.store(saved_ptr + offsets, x, inside)
                nodes = tl.arange(0, 64)[None, :]
                is_seen = tl.load(ancestors_ptr + start + tokens, tokens < count, 0) >> nodes & 1
            parents = tl.max(tl.where((is_seen != 0) & (nodes < indices), nodes, -1), 1)
            indices = tl.minimum(parents[:, None], indices - 1)

    mixed *= tl.sigmoid(mixed)
    if head < 2 * NUM_UNIT_HEADS:
        scale = tl.where(head < NUM_UNIT_HEADS, KEY_DIM**-0.5, 1.0)
        mixed *= tl.rsqrt(tl.sum(mixed * mixed, 1, keep_dims=True) + _L2_EPS) * scale
    tl.store(out_ptr + offsets, mixed, inside)
    if saved_ptr is None:  # noqa: SIM102
        if first_token == 0:  # the only program that reads the old state
            _commit_inputs(
                sources, None, count, prefix_length, slots_ptr, state_ptrs, is_channel,
                PAGE_SIZE, WIDTH - 1, NUM_CHANNELS,
            )  # fmt: skip


def _causal_conv_triton(
    x: Tensor,
    weights: ConvWeights,
    states: Tensor,
    metadata: AttentionMetadata,
    saved: Tensor | None,
    out: Tensor,
) -> None:
    width, num_channels = weights.taps.shape
    assert width <= _BLOCK_TOKENS
    # A decode step's few tokens need no more, and a prefill chunk must have one tile size.
    is_decode = metadata.ancestors is not None and metadata.max_queries <= 4
    block_tokens = triton.next_power_of_2(metadata.max_queries) if is_decode else _BLOCK_TOKENS
    num_heads = triton.cdiv(num_channels, weights.key_dim)
    _causal_conv_kernel[num_heads, triton.cdiv(metadata.max_queries, block_tokens), len(metadata)](
        x,
        x.stride(0),
        weights.taps,
        weights.bias,
        states,
        saved,
        out,
        *slot_arguments(metadata),
        metadata.ancestors,
        metadata.table.page_size,
        width,
        num_channels,
        weights.key_dim,
        weights.num_unit_heads,
        block_tokens,
        num_warps=min(block_tokens, 8),
        **pdl_options(x),
    )


def _commit_conv_torch(
    states: Tensor,  # [num_layers, num_slots, width - 1, num_channels]
    saved: Tensor,  # [num_layers, num_nodes, num_channels]
    metadata: AttentionMetadata,
    accepted: Accepted,
) -> None:
    """Moves every layer's state past each tree's accepted path."""
    paths = zip(state_sequences(metadata), accepted.nodes, accepted.lengths, strict=True)
    for seq, nodes, length in paths:
        for own, inputs in zip(states, saved[:, seq.start + nodes[:length]], strict=True):
            _commit_torch(_with_state(inputs, own, seq), own, seq)


@triton.jit(do_not_specialize=[*UNALIGNED, "num_slots", "num_nodes", "max_accept_length"])
def _commit_conv_kernel(
    states_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    paths_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    prefix_lengths_ptr: tl.tensor,
    max_pages: int,
    num_slots: int,
    num_nodes: int,
    max_accept_length: int,
    PAGE_SIZE: tl.constexpr,
    NUM_KEPT: tl.constexpr,
    NUM_CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    layer, seq = tl.program_id(1).to(tl.int64), tl.program_id(2)
    start, _, prefix_length, slots_ptr = load_sequence(
        seq, pages_ptr, rows_ptr, cu_seqlens_ptr, prefix_lengths_ptr, max_pages
    )
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    x_ptrs = saved_ptr + (layer * num_nodes + start) * NUM_CHANNELS + channels
    state_ptrs = states_ptr + layer * num_slots * (NUM_KEPT * NUM_CHANNELS) + channels
    state_end = (tl.load(slots_ptr).to(tl.int64) + 1) * (NUM_KEPT * NUM_CHANNELS)
    _commit_inputs(
        (x_ptrs, NUM_CHANNELS, state_ptrs + state_end, NUM_CHANNELS, prefix_length),
        paths_ptr + seq * max_accept_length, tl.load(lengths_ptr + seq), prefix_length, slots_ptr,
        state_ptrs, channels < NUM_CHANNELS, PAGE_SIZE, NUM_KEPT, NUM_CHANNELS,
    )  # fmt: skip


def _commit_conv_triton(
    states: Tensor, saved: Tensor, metadata: AttentionMetadata, accepted: Accepted
) -> None:
    num_layers, num_slots, num_kept, num_channels = states.shape
    _commit_conv_kernel[triton.cdiv(num_channels, _COMMIT_CHANNELS), num_layers, len(metadata)](
        states,
        saved,
        accepted.nodes,
        accepted.lengths,
        *slot_arguments(metadata),
        num_slots,
        saved.shape[1],
        accepted.nodes.shape[1],
        metadata.table.page_size,
        num_kept,
        num_channels,
        _COMMIT_CHANNELS,
        num_warps=2,
    )


causal_conv = Op(_causal_conv_triton, _causal_conv_torch)
commit_conv = Op(_commit_conv_triton, _commit_conv_torch)
