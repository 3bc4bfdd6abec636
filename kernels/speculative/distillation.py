"""The terms of a drafter's loss, from its logits and the target's probabilities, with gradients.

In torch, a float32 softmax over the vocabulary and its gradient are most of a training step. Here
the forward pass writes a few numbers a row, and the backward pass makes the softmax again.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.dispatch import Op

_BLOCK = 4096


class LossTerms(NamedTuple):
    """Each is [batch, positions] float32."""

    cross_entropy: Tensor
    overlap: Tensor  # the sum of each token's lesser probability: 1 - total variation
    logprob: Tensor  # of the given token
    lse: Tensor  # the log-sum-exp of the logits, without a gradient


def _loss_terms_torch(
    logits: Tensor,  # [batch, positions, vocab_size]
    labels: Tensor,  # the same, with any strides but the last. They may add up to less than 1
    tokens: Tensor,  # [batch, positions] int64
) -> LossTerms:
    logprobs, labels = logits.float().log_softmax(2), labels.float()
    return LossTerms(
        -(labels * logprobs).sum(2),
        logprobs.exp().minimum(labels).sum(2),
        logprobs.gather(2, tokens[..., None])[..., 0],
        (logits[..., 0] - logprobs[..., 0]).detach(),
    )


@triton.jit
def _load_row(
    pointer: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr, other: float
) -> tl.tensor:
    return tl.load(pointer + columns, columns < SIZE, other).to(tl.float32)


@triton.jit(do_not_specialize=["num_positions"])
def _loss_terms_kernel(
    logits_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    batch_stride: int,
    position_stride: int,
    num_positions: int,
    tokens_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * VOCAB_SIZE
    labels_ptr += row // num_positions * batch_stride + row % num_positions * position_stride
    largest, exp_sum = -float("inf"), 0.0
    for start in range(0, VOCAB_SIZE, BLOCK):
        logits = _load_row(logits_ptr, start + tl.arange(0, BLOCK), VOCAB_SIZE, -float("inf"))
        before, largest = largest, tl.maximum(largest, tl.max(logits))
        exp_sum = exp_sum * tl.exp(before - largest) + tl.sum(tl.exp(logits - largest))
    lse = largest + tl.log(exp_sum)

    cross_entropy, overlap, mass, lesser = (tl.zeros([BLOCK], tl.float32),) * 4
    for start in range(0, VOCAB_SIZE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logprobs = _load_row(logits_ptr, columns, VOCAB_SIZE, -float("inf")) - lse
        labels, probs = _load_row(labels_ptr, columns, VOCAB_SIZE, 0.0), tl.exp(logprobs)
        cross_entropy -= labels * tl.where(columns < VOCAB_SIZE, logprobs, 0.0)
        overlap += tl.minimum(probs, labels)
        mass += labels
        lesser += tl.where(probs < labels, probs, 0.0)
    sums_ptr += 6 * row
    tl.store(sums_ptr, tl.sum(cross_entropy))
    tl.store(sums_ptr + 1, tl.sum(overlap))
    tl.store(sums_ptr + 2, tl.load(logits_ptr + tl.load(tokens_ptr + row)).to(tl.float32) - lse)
    tl.store(sums_ptr + 3, lse)
    tl.store(sums_ptr + 4, tl.sum(mass))
    tl.store(sums_ptr + 5, tl.sum(lesser))


@triton.jit(do_not_specialize=["num_positions"])
def _loss_gradient_kernel(
    logits_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    batch_stride: int,
    position_stride: int,
    num_positions: int,
    tokens_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    weights_ptr: tl.tensor,  # the gradients of the sums
    out_ptr: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    labels_ptr += row // num_positions * batch_stride + row % num_positions * position_stride
    sums_ptr, weights_ptr = sums_ptr + 6 * row, weights_ptr + 6 * row
    labels = _load_row(labels_ptr, columns, VOCAB_SIZE, 0.0)
    logits = _load_row(logits_ptr + row * VOCAB_SIZE, columns, VOCAB_SIZE, 0.0)
    probs = tl.exp(logits - tl.load(sums_ptr + 3))
    out = tl.load(weights_ptr) * (tl.load(sums_ptr + 4) * probs - labels)
    out += tl.load(weights_ptr + 1) * probs * ((probs < labels) - tl.load(sums_ptr + 5))
    out += tl.load(weights_ptr + 2) * ((columns == tl.load(tokens_ptr + row)) - probs)
    tl.store(out_ptr + row * VOCAB_SIZE + columns, out, columns < VOCAB_SIZE)


class _RowSums(torch.autograd.Function):
    """[batch, positions, 6]: the `LossTerms`, and two more sums that the gradient needs."""

    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor, tokens: Tensor) -> Tensor:
        sums = logits.new_empty(*tokens.shape, 6, dtype=torch.float32)
        rows = (logits, labels, *labels.stride()[:2], tokens.shape[1], tokens, sums)
        _loss_terms_kernel[(tokens.numel(),)](*rows, logits.shape[2], _BLOCK, num_warps=8)
        context.save_for_backward(logits, labels, tokens, sums)
        return sums

    @staticmethod
    def backward(context: Any, weights: Tensor) -> tuple[Tensor, None, None]:
        logits, labels, tokens, sums = context.saved_tensors
        rows = (logits, labels, *labels.stride()[:2], tokens.shape[1], tokens, sums)
        out, size = torch.empty_like(logits), logits.shape[2]
        grid = (tokens.numel(), triton.cdiv(size, _BLOCK))
        _loss_gradient_kernel[grid](*rows, weights.contiguous(), out, size, _BLOCK, num_warps=8)
        return out, None, None


def _loss_terms_triton(logits: Tensor, labels: Tensor, tokens: Tensor) -> LossTerms:
    *terms, lse, _, _ = _RowSums.apply(logits.contiguous(), labels, tokens.contiguous()).unbind(2)
    return LossTerms._make([*terms, lse.detach()])


loss_terms = Op(_loss_terms_triton, _loss_terms_torch)
