"""Grows a whole draft tree from a block drafter's *shortlists*: each slot's few best tokens.

It gives the candidates that `grow` would give level by level, but in one kernel.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.dispatch import Op
from outrider.kernels.speculative.tree import Candidates, grow
from outrider.kernels.topk_keys import NO_KEY, largest_keys, pack_key, unpack_key


def _empty_candidates(children: Tensor) -> Candidates:
    num_rows, depth, _, topk = children.shape
    return Candidates.empty(num_rows, topk + (depth - 1) * topk**2, children.device)


def _grow_from_shortlists_torch(
    shortlists: Tensor,  # [num_rows, depth, count] int32
    children: Tensor,  # [num_rows, depth, count or 1, topk]: each parent's, by place in the list
    logprobs: Tensor,  # the same. The root's are those of the first level's first parent
) -> Candidates:
    """While it grows, a node holds its place in its level's shortlist instead of its token."""
    (num_rows, depth, count), topk = shortlists.shape, children.shape[3]
    tables = [x.expand(-1, -1, count, -1) for x in (children.int(), logprobs)]
    candidates, rows = _empty_candidates(children), torch.arange(num_rows)[:, None]
    frontier, parents = None, torch.zeros_like(rows)
    for level in range(depth):
        places, scores = (table[rows, level, parents].flatten(0, 1) for table in tables)
        frontier = grow.twin(places, scores, frontier, level, candidates)
        parents = frontier.tokens
    levels = (torch.arange(candidates.tokens.shape[1]) - topk) // topk**2 + 1
    return candidates._replace(tokens=shortlists[rows, levels, candidates.tokens])


@triton.jit
def _grow_from_shortlists_kernel(
    shortlists_ptr: tl.tensor,
    children_ptr: tl.tensor,
    logprobs_ptr: tl.tensor,
    all_tokens_ptr: tl.tensor,
    all_parents_ptr: tl.tensor,
    all_scores_ptr: tl.tensor,
    DEPTH: tl.constexpr,
    COUNT: tl.constexpr,
    NUM_PARENTS: tl.constexpr,
    TOPK: tl.constexpr,
    BLOCK_TOPK: tl.constexpr,
) -> None:
    row, nodes = tl.program_id(0), tl.arange(0, BLOCK_TOPK * BLOCK_TOPK)
    first_candidate = row * (TOPK + (DEPTH - 1) * TOPK * TOPK)
    # Of each node's parent: its place in its shortlist, its candidate's index, and its score.
    places, parents = tl.zeros_like(nodes), tl.full(nodes.shape, -1, tl.int32)
    scores, start = tl.zeros(nodes.shape, tl.float32), 0
    for level in range(DEPTH):
        num_nodes = tl.where(level == 0, TOPK, TOPK * TOPK)
        exists, slot = nodes < num_nodes, row * DEPTH + level
        entries = (slot * NUM_PARENTS + places % NUM_PARENTS) * TOPK + nodes % TOPK
        places = tl.load(children_ptr + entries, exists, 0).to(tl.int32)
        logprobs = tl.load(logprobs_ptr + entries, exists, 0.0)
        scores += tl.where(logprobs > 0, 0.0, logprobs)  # no child may outscore its parent
        recorded = first_candidate + start + nodes
        tl.store(all_tokens_ptr + recorded, tl.load(shortlists_ptr + slot * COUNT + places), exists)
        tl.store(all_parents_ptr + recorded, parents, exists)
        tl.store(all_scores_ptr + recorded, scores, exists)

        keys = largest_keys(tl.where(exists, pack_key(scores, nodes), NO_KEY), TOPK, BLOCK_TOPK)
        _, best = unpack_key(tl.gather(keys, tl.minimum(nodes // TOPK, TOPK - 1), 0))
        places, scores = tl.gather(places, best, 0), tl.gather(scores, best, 0)
        parents = start + best
        start += num_nodes


def _grow_from_shortlists_triton(
    shortlists: Tensor, children: Tensor, logprobs: Tensor
) -> Candidates:
    (num_rows, depth, num_parents, topk), candidates = children.shape, _empty_candidates(children)
    _grow_from_shortlists_kernel[(num_rows,)](
        *(x.contiguous() for x in (shortlists, children, logprobs)),
        *candidates,
        depth,
        shortlists.shape[2],
        num_parents,
        topk,
        triton.next_power_of_2(topk),
        num_warps=1,
    )
    return candidates


grow_from_shortlists = Op(_grow_from_shortlists_triton, _grow_from_shortlists_torch)
