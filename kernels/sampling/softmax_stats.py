"""A softmax's normalizer and a token's rank, for chosen rows of the logits.

The rows are chosen on the device, and padding reads none. Each is added up in an order of its own,
so its result has the same bits in any batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.dispatch import Op

_BLOCK = 4096
_CPU_ROWS = 32  # at a time, in float32


def _softmax_stats_torch(
    logits: Tensor,  # [num_rows, vocab_size]
    rows: Tensor,  # [num_tokens] int64: each token's row, or -1 for padding
    own_logits: Tensor,  # [num_tokens] float32
) -> Tensor:
    """[num_tokens, 3] float32: the largest logit, the sum of exp(logit - largest), and the number
    of logits above the token's own. Padding gets 0, 1 and 0.
    """
    stats = torch.tensor([0.0, 1.0, 0.0]).repeat(len(rows), 1)
    for tokens in (rows >= 0).nonzero()[:, 0].split(_CPU_ROWS):
        x = logits[rows[tokens]].float()
        largest, num_above = x.amax(1), (x > own_logits[tokens, None]).sum(1)
        stats[tokens] = torch.stack([largest, x.sub_(largest[:, None]).exp_().sum(1), num_above], 1)
    return stats


@triton.jit(do_not_specialize=["rows_ptr", "own_logits_ptr"])
def _softmax_stats_kernel(
    logits_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    own_logits_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    row, stats_ptr = tl.load(rows_ptr + token), stats_ptr + 3 * token
    if row < 0:
        tl.store(stats_ptr, 0.0)
        tl.store(stats_ptr + 1, 1.0)
        tl.store(stats_ptr + 2, 0.0)
        return
    logits_ptr, lanes = logits_ptr + row * VOCAB_SIZE, tl.arange(0, BLOCK)
    own, num_above = tl.load(own_logits_ptr + token), tl.zeros([BLOCK], tl.float32)
    maxima = tl.full([BLOCK], -float("inf"), tl.float32)
    for start in range(0, VOCAB_SIZE, BLOCK):
        columns = start + lanes
        x = tl.load(logits_ptr + columns, columns < VOCAB_SIZE, -float("inf")).to(tl.float32)
        maxima = tl.maximum(maxima, x)
        num_above += (x > own).to(tl.float32)
    largest, sums = tl.max(maxima), tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB_SIZE, BLOCK):  # the row is in the L2 cache by now
        columns = start + lanes
        x = tl.load(logits_ptr + columns, columns < VOCAB_SIZE, -float("inf")).to(tl.float32)
        sums += tl.exp(x - largest)
    tl.store(stats_ptr, largest)
    tl.store(stats_ptr + 1, tl.sum(sums))
    tl.store(stats_ptr + 2, tl.sum(num_above))


def _softmax_stats_triton(logits: Tensor, rows: Tensor, own_logits: Tensor) -> Tensor:
    stats = own_logits.new_empty(len(rows), 3)
    _softmax_stats_kernel[(len(rows),)](
        logits, rows, own_logits, stats, logits.shape[1], _BLOCK, num_warps=8
    )
    return stats


softmax_stats = Op(_softmax_stats_triton, _softmax_stats_torch)
