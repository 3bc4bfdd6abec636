"""FlashAttention's online softmax, the inner step of every attention kernel here.

The state is (acc, exp_sum, max_score), which the paper calls O, l and m. Scores are in base 2.
"""

import math

import triton
import triton.language as tl

# Finite, so that a query that sees no key of a split gives a weight of 0 and not NaN.
_NO_SCORE = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def empty_softmax(BLOCK_PAIRS: tl.constexpr, BLOCK_DIM: tl.constexpr) -> tl.tuple:
    return (
        tl.zeros([BLOCK_PAIRS, BLOCK_DIM], tl.float32),
        tl.zeros([BLOCK_PAIRS], tl.float32),
        tl.full([BLOCK_PAIRS], _NO_SCORE, tl.float32),
    )


@triton.jit
def start_softmax(
    sinks_ptr: tl.tensor,
    heads: tl.tensor,  # [pairs]
    is_first: tl.tensor,  # of the splits, since only one may count the sink
    BLOCK_DIM: tl.constexpr,
) -> tl.tuple:
    """A softmax that has seen only each head's sink, if there are any."""
    acc, exp_sum, max_score = empty_softmax(heads.shape[0], BLOCK_DIM)
    if sinks_ptr is not None:
        exp_sum = tl.where(is_first, 1.0, exp_sum)
        max_score = tl.where(is_first, tl.load(sinks_ptr + heads) * _LOG2_E, max_score)
    return acc, exp_sum, max_score


@triton.jit
def update_softmax(
    state: tl.tuple,
    scores: tl.tensor,  # [pairs, keys]
    values: tl.tensor,  # [keys, dims]
    scale: float,  # of the scores. Here it shares an instruction with the subtraction
) -> tl.tuple:
    acc, exp_sum, max_score = state
    new_max = tl.maximum(max_score, tl.max(scores, 1) * scale)
    weights, decay = tl.exp2(scores * scale - new_max[:, None]), tl.exp2(max_score - new_max)
    acc *= decay[:, None]
    acc = tl.dot(weights.to(values.dtype), values, acc, input_precision="ieee")
    return acc, exp_sum * decay + tl.sum(weights, 1), new_max


@triton.jit
def merge_softmax(state: tl.tuple, split: tl.tuple) -> tl.tuple:
    max_score = tl.maximum(state[2], split[2])
    old, new = tl.exp2(state[2] - max_score), tl.exp2(split[2] - max_score)
    acc = state[0] * old[:, None] + split[0] * new[:, None]
    return acc, state[1] * old + split[1] * new, max_score
