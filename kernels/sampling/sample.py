"""Gumbel-max sampling with top-k output: the target takes the best token, a drafter several.

Tokens are ranked by *score*: logit + temperature x noise. That has the argmax of logit /
temperature + noise, and makes greedy decoding the case of temperature 0. One kernel finds the best
of each block of the vocabulary and a second merges the blocks, so that one row fills the GPU.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.dispatch import Op
from outrider.kernels.pdl import pdl_options, pdl_trigger_and_wait
from outrider.kernels.sampling.gumbel import gumbel, gumbel_torch
from outrider.kernels.sampling.topk_topp import SamplingTable
from outrider.kernels.topk_keys import NO_KEY, largest_keys, pack_key, unpack_key

_BLOCK = 2048
_CACHED_SCORES = 2**17  # a CPU makes so much noise at a time, which stays in its cache


class TopTokens(NamedTuple):
    """The top-scoring tokens, best first. Each field is [num_nodes, count]."""

    tokens: Tensor
    logprobs: Tensor  # the log-softmax of the scores
    scores: Tensor  # logit + temperature x noise


def _best_tokens_torch(
    logits: Tensor,  # [num_nodes, vocab_size]
    rows: Tensor,  # [num_nodes]
    positions: Tensor,  # [num_nodes], of the token that is being chosen
    table: SamplingTable,
    count: int,
    cutoffs: Tensor | None = None,  # [num_nodes], from `find_cutoffs`
    vocabulary: Tensor | None = None,  # [vocab_size] int32: token ids of a shard or a draft head
) -> TopTokens:
    tokens = torch.arange(logits.shape[1], dtype=torch.int32) if vocabulary is None else vocabulary
    scores, temperatures = logits.to(torch.float32, copy=True), table.temperatures[rows, None]
    if temperatures.any():
        if cutoffs is not None:
            scores.masked_fill_(scores < cutoffs[:, None], -torch.inf)
        sampled = temperatures[:, 0].nonzero()[:, 0]
        for nodes in sampled.split(max(_CACHED_SCORES // len(tokens), 1)):
            noise = gumbel_torch(table.seeds[rows[nodes], None], positions[nodes, None], tokens)
            scores.index_add_(0, nodes, temperatures[nodes] * noise)

    # Unlike topk, max breaks ties towards the lower index.
    remaining = scores.nan_to_num(nan=torch.finfo(torch.float32).min)
    columns = []
    for _ in range(count):
        columns.append(remaining.max(1, keepdim=True).indices)
        remaining.scatter_(1, columns[-1], -torch.inf)
    best = torch.cat(columns, dim=1)
    return TopTokens(tokens[best], scores.log_softmax(1).gather(1, best), scores.gather(1, best))


@triton.jit(do_not_specialize=["rows_ptr", "positions_ptr"])
def _best_of_block_kernel(
    logits_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    cutoffs_ptr: tl.tensor,
    vocabulary_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_trigger_and_wait(USE_PDL)
    node, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = block * BLOCK + tl.arange(0, BLOCK)
    inside = columns < VOCAB_SIZE
    scores = tl.load(logits_ptr + node * VOCAB_SIZE + columns, inside, -float("inf")).to(tl.float32)
    row = tl.load(rows_ptr + node)
    temperature = tl.load(temperatures_ptr + row)
    if temperature > 0:
        if cutoffs_ptr is not None:
            scores = tl.where(scores < tl.load(cutoffs_ptr + node), -float("inf"), scores)
        tokens = columns
        if vocabulary_ptr is not None:
            tokens = tl.load(vocabulary_ptr + columns, inside, other=0)
        noise = gumbel(tl.load(seeds_ptr + row), tl.load(positions_ptr + node), tokens)
        scores += temperature * noise

    part = node * tl.num_programs(1) + block
    keys = largest_keys(tl.where(inside, pack_key(scores, columns), NO_KEY), COUNT, BLOCK_COUNT)
    tl.store(keys_ptr + part * BLOCK_COUNT + tl.arange(0, BLOCK_COUNT), keys)
    max_score = tl.maximum(tl.max(scores), -1e30)
    exp_sum = tl.maximum(tl.sum(tl.exp(scores - max_score)), 1.0)
    tl.store(lse_ptr + part, max_score + tl.log(exp_sum))


@triton.jit
def _merge_blocks_kernel(
    keys_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    vocabulary_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    logprobs_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    NUM_PARTS: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_trigger_and_wait(USE_PDL)
    node = tl.program_id(0)
    parts, offsets = tl.arange(0, BLOCK_PARTS), tl.arange(0, BLOCK_PARTS * BLOCK_COUNT)
    lse = tl.load(lse_ptr + node * NUM_PARTS + parts, parts < NUM_PARTS, other=-float("inf"))
    max_score = tl.max(lse)
    total_lse = max_score + tl.log(tl.sum(tl.exp(lse - max_score)))

    NUM_KEYS: tl.constexpr = NUM_PARTS * BLOCK_COUNT
    keys = tl.load(keys_ptr + node * NUM_KEYS + offsets, offsets < NUM_KEYS, other=NO_KEY)
    scores, tokens = unpack_key(largest_keys(keys, COUNT, BLOCK_COUNT))
    places = tl.arange(0, BLOCK_COUNT)
    if vocabulary_ptr is not None:
        tokens = tl.load(vocabulary_ptr + tokens, places < COUNT)
    tl.store(tokens_ptr + node * COUNT + places, tokens, places < COUNT)
    tl.store(logprobs_ptr + node * COUNT + places, scores - total_lse, places < COUNT)
    tl.store(scores_ptr + node * COUNT + places, scores, places < COUNT)


def _best_tokens_triton(
    logits: Tensor,
    rows: Tensor,
    positions: Tensor,
    table: SamplingTable,
    count: int,
    cutoffs: Tensor | None = None,
    vocabulary: Tensor | None = None,
) -> TopTokens:
    num_nodes, vocab_size = logits.shape
    num_parts, block_count = triton.cdiv(vocab_size, _BLOCK), triton.next_power_of_2(count)
    keys = logits.new_empty(num_nodes, num_parts, block_count, dtype=torch.int64)
    lse = logits.new_empty(num_nodes, num_parts, dtype=torch.float32)
    _best_of_block_kernel[(num_nodes, num_parts)](
        logits,
        rows,
        positions,
        table.seeds,
        table.temperatures,
        cutoffs,
        vocabulary,
        keys,
        lse,
        vocab_size,
        count,
        _BLOCK,
        block_count,
        **pdl_options(logits),
    )
    dtypes = (torch.int32, torch.float32, torch.float32)
    best = TopTokens(*(logits.new_empty(num_nodes, count, dtype=dtype) for dtype in dtypes))
    _merge_blocks_kernel[(num_nodes,)](
        keys,
        lse,
        vocabulary,
        *best,
        num_parts,
        count,
        triton.next_power_of_2(num_parts),
        block_count,
        num_warps=1,
        **pdl_options(logits),
    )
    return best


best_tokens = Op(_best_tokens_triton, _best_tokens_torch)
