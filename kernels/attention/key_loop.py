"""The inner loop of paged and cascade attention: a tile of queries over a range of paged keys."""

import triton
import triton.language as tl

from outrider.kernels.attention.fp8_kv import load_even_and_odd
from outrider.kernels.attention.metadata import load_slots
from outrider.kernels.attention.online_softmax import update_softmax
from outrider.kernels.pdl import pdl_prefetch


@triton.jit
def prefetch_keys(
    kv_ptrs: tl.tuple,
    first_key: tl.tensor,
    end_key: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    SLOT_SIZE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Starts on a range's first block. In a small batch, waiting for it is most of the time."""
    keys_ptr, values_ptr, row_pages_ptr = kv_ptrs
    LINE: tl.constexpr = min(1024 // keys_ptr.dtype.element_ty.primitive_bitwidth, BLOCK_DIM)
    lines = tl.arange(0, BLOCK_KEYS * BLOCK_DIM // LINE)
    indices = first_key + lines // (BLOCK_DIM // LINE)
    if first_key < end_key:
        slots = load_slots(row_pages_ptr, tl.minimum(indices, end_key - 1), lines >= 0, PAGE_SIZE)
        offsets = slots * SLOT_SIZE + lines * LINE % BLOCK_DIM
        pdl_prefetch(keys_ptr + offsets, USE_PDL)
        pdl_prefetch(values_ptr + offsets, USE_PDL)


@triton.jit
def attend_to_keys(
    state: tl.tuple,
    queries: tl.tensor,  # [pairs, dims]
    kv_ptrs: tl.tuple,
    mask_inputs: tl.tuple,
    first_key: tl.tensor,
    end_key: tl.tensor,
    scale: float,
    MASKED: tl.constexpr,
    IS_TREE: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SLOT_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tuple:
    """Folds a range of keys into an online softmax."""
    keys_ptr, values_ptr, row_pages_ptr = kv_ptrs
    dims = tl.arange(0, queries.shape[1])[None, :]
    # Only a tile of 16 pairs takes its values from registers.
    IS_FP8: tl.constexpr = values_ptr.dtype.element_ty.is_fp8() and queries.dtype.is_fp16()
    IS_WHOLE: tl.constexpr = queries.shape[1] == HEAD_DIM and HEAD_DIM >= 64
    IN_HALVES: tl.constexpr = IS_FP8 and IS_WHOLE and queries.shape[0] == 16
    if IN_HALVES:
        even_acc, odd_acc = state[0].reshape(16, HEAD_DIM // 2, 2).split()
        state = (even_acc, state[1], state[2])
    for start in range(first_key, end_key, BLOCK_KEYS):
        indices = start + tl.arange(0, BLOCK_KEYS)
        exists = indices < end_key if MASKED else tl.full([BLOCK_KEYS], True, tl.int1)
        offsets = load_slots(row_pages_ptr, indices, exists, PAGE_SIZE)[:, None] * SLOT_SIZE
        inside = exists[:, None] & (dims < HEAD_DIM)
        keys = tl.load(keys_ptr + offsets + dims, inside, other=0.0).to(queries.dtype)
        if IN_HALVES:
            evens, odds = load_even_and_odd(values_ptr, offsets, exists[:, None], HEAD_DIM)
        else:
            values = tl.load(values_ptr + offsets + dims, inside, other=0.0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if MASKED:
            prefix_length, positions, ancestors = mask_inputs
            if IS_TREE:
                bits = (indices - prefix_length)[None, :]
                visible = (bits < 0) | ((ancestors[:, None] >> (bits & 63)) & 1 != 0)
            else:
                visible = indices[None, :] <= ancestors[:, None]  # each query's last key
            if WINDOW is not None:
                visible &= indices[None, :] > positions[:, None] - WINDOW
            scores = tl.where(visible & exists[None, :], scores, -float("inf"))
        if IN_HALVES:  # the compiler computes the two calls' weights once
            odd_acc = update_softmax((odd_acc, state[1], state[2]), scores, odds, scale)[0]
            values = evens
        state = update_softmax(state, scores, values, scale)
    if IN_HALVES:
        state = (tl.interleave(state[0], odd_acc), state[1], state[2])
    return state
