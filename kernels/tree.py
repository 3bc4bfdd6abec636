"""EAGLE-2's dynamic tree: grow candidates level by level, then keep the best of them all."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..configs.shape import TreeShape
from .dispatch import Op
from .order import NO_KEY, largest_keys, pack_key, unpack_key
from .overlap import hand_over, overlapped


class Tree(NamedTuple):
    """One tree a row, its nodes ordered by path score, so that any prefix is a tree as well.

    Node 0 is the root: the last committed token. Siblings hold different tokens. A node other than
    the root whose parent is -1 is padding, and is never accepted.
    """

    tokens: Tensor  # [num_rows, size] int32
    parents: Tensor  # [num_rows, size] int32
    ancestors: Tensor  # [num_rows, size] int64: bit i is set if node i is this one or above it


class Candidates(NamedTuple):
    """Every node that drafting scores, level after level, without the root."""

    tokens: Tensor  # [num_rows, num_candidates - 1] int32
    parents: Tensor  # the same; an index into these, or -1 under the root
    scores: Tensor  # the same, float32: the log-probability of the path

    @classmethod
    def empty(cls, num_rows: int, shape: TreeShape, device: torch.device) -> "Candidates":
        size = (num_rows, shape.num_candidates - 1)
        dtypes = (torch.int32, torch.int32, torch.float32)
        return cls(*(torch.empty(size, dtype=dtype, device=device) for dtype in dtypes))


class Frontier(NamedTuple):
    """The best nodes of one level: the ones that the next draft pass expands."""

    tokens: Tensor  # [num_rows, topk] int32
    ancestors: Tensor  # [num_rows, topk] int64, over the frontiers so far, laid end to end
    candidates: Tensor  # [num_rows, topk] int32: where each node is among the candidates
    sources: Tensor  # [num_rows, topk] int32: its parent's place in the last pass's flat batch


def _level_start(level: int, topk: int) -> int:
    return 0 if level == 0 else topk + (level - 1) * topk**2


def _best_first(scores: Tensor, count: int) -> Tensor:
    ordered = scores.nan_to_num(-torch.inf, neginf=-torch.inf).sort(stable=True, descending=True)
    return ordered.indices[:, :count]


def _grow_torch(
    tokens: Tensor,  # [num_rows * num_parents, topk]: the children of `frontier`, or of the root
    log_probs: Tensor,  # the same
    frontier: Frontier | None,
    level: int,
    candidates: Candidates,
) -> Frontier:
    """Records the children in `candidates`, and returns the best of them."""
    num_rows, topk = len(candidates.tokens), tokens.shape[1]
    tokens, scores = tokens.view(num_rows, -1), log_probs.view(num_rows, -1).clamp(max=0)
    parents = torch.full_like(tokens, -1)
    if frontier is not None:
        parents = frontier.candidates.repeat_interleave(topk, dim=1)
        scores = scores + candidates.scores.gather(1, parents.long())
    start = _level_start(level, topk)
    for column, values in zip(candidates, (tokens, parents, scores), strict=True):
        column[:, start : start + tokens.shape[1]] = values

    best = _best_first(scores, topk)
    # The last frontier is never expanded, so its bits may wrap.
    ancestors = (1 << (level * topk + torch.arange(topk)) % 64).repeat(num_rows, 1)
    if frontier is not None:
        ancestors |= frontier.ancestors.gather(1, best // topk)
    sources = torch.arange(num_rows)[:, None] * (tokens.shape[1] // topk) + best // topk
    return Frontier(tokens.gather(1, best), ancestors, (start + best).int(), sources.int())


@triton.jit(do_not_specialize=["start", "first_bit"])
def _grow_kernel(
    tokens_ptr: tl.tensor,
    log_probs_ptr: tl.tensor,
    old_ancestors_ptr: tl.tensor,
    old_candidates_ptr: tl.tensor,
    all_tokens_ptr: tl.tensor,
    all_parents_ptr: tl.tensor,
    all_scores_ptr: tl.tensor,
    new_tokens_ptr: tl.tensor,
    new_ancestors_ptr: tl.tensor,
    new_candidates_ptr: tl.tensor,
    new_sources_ptr: tl.tensor,
    start: int,
    first_bit: int,
    NUM_CANDIDATES: tl.constexpr,
    NUM_PARENTS: tl.constexpr,
    TOPK: tl.constexpr,
    BLOCK_TOPK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    hand_over(OVERLAP)
    row = tl.program_id(0)
    children = tl.arange(0, BLOCK_TOPK * BLOCK_TOPK)
    exists = children < NUM_PARENTS * TOPK
    tokens_ptr += row * NUM_PARENTS * TOPK
    # Rounding must not lift a child above its parent.
    scores = tl.load(log_probs_ptr + row * NUM_PARENTS * TOPK + children, exists)
    scores = tl.where(scores > 0, 0.0, scores)
    parents = tl.full(children.shape, -1, tl.int32)
    if old_candidates_ptr is not None:
        parents = tl.load(old_candidates_ptr + row * TOPK + children // TOPK, exists)
        scores += tl.load(all_scores_ptr + row * NUM_CANDIDATES + parents, exists)
    recorded = row * NUM_CANDIDATES + start + children
    tl.store(all_tokens_ptr + recorded, tl.load(tokens_ptr + children, exists), exists)
    tl.store(all_parents_ptr + recorded, parents, exists)
    tl.store(all_scores_ptr + recorded, scores, exists)

    keys = tl.where(exists, pack_key(scores, children), NO_KEY)
    _, best = unpack_key(largest_keys(keys, TOPK, BLOCK_TOPK))
    places = tl.arange(0, BLOCK_TOPK)
    kept, offsets = places < TOPK, row * TOPK + places
    ancestors = tl.full(places.shape, 1, tl.int64) << ((first_bit + places) & 63)
    if old_ancestors_ptr is not None:
        ancestors |= tl.load(old_ancestors_ptr + row * TOPK + best // TOPK, kept)
    tl.store(new_tokens_ptr + offsets, tl.load(tokens_ptr + best, kept), kept)
    tl.store(new_ancestors_ptr + offsets, ancestors, kept)
    tl.store(new_candidates_ptr + offsets, start + best, kept)
    tl.store(new_sources_ptr + offsets, row * NUM_PARENTS + best // TOPK, kept)


def _grow_triton(
    tokens: Tensor, log_probs: Tensor, frontier: Frontier | None, level: int, candidates: Candidates
) -> Frontier:
    (num_rows, num_candidates), topk = candidates.tokens.shape, tokens.shape[1]
    dtypes = (torch.int32, torch.int64, torch.int32, torch.int32)
    grown = Frontier(*(tokens.new_empty(num_rows, topk, dtype=dtype) for dtype in dtypes))
    _grow_kernel[(num_rows,)](
        tokens,
        log_probs,
        *((None, None) if frontier is None else (frontier.ancestors, frontier.candidates)),
        *candidates,
        *grown,
        _level_start(level, topk),
        level * topk,
        num_candidates,
        len(tokens) // num_rows,
        topk,
        triton.next_power_of_2(topk),
        num_warps=1,
        **overlapped(tokens),
    )
    return grown


def _select_torch(
    roots: Tensor,  # [num_rows] int32
    candidates: Candidates,
    shape: TreeShape,
) -> Tree:
    """The root and the best candidates. A tie goes to the shallower, so no parent is left out."""
    best = _best_first(candidates.scores, shape.size - 1)
    picked = torch.cat([torch.full_like(best[:, :1], -1), best], dim=1)
    is_parent = candidates.parents.gather(1, best)[:, :, None] == picked[:, None, :]
    parents = torch.cat([picked[:, :1], is_parent.int().argmax(2)], dim=1)
    ancestors = (1 << torch.arange(shape.size)).repeat(len(roots), 1)
    for _ in range(shape.depth):
        ancestors |= ancestors.gather(1, parents.clamp(min=0))
    tokens = torch.cat([roots[:, None], candidates.tokens.gather(1, best)], dim=1)
    return Tree(tokens, parents.int(), ancestors)


@triton.jit
def _select_kernel(
    roots_ptr: tl.tensor,
    all_tokens_ptr: tl.tensor,
    all_parents_ptr: tl.tensor,
    all_scores_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    parents_ptr: tl.tensor,
    ancestors_ptr: tl.tensor,
    NUM_CANDIDATES: tl.constexpr,
    DEPTH: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_CANDIDATES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    first = row * NUM_CANDIDATES
    candidates = tl.arange(0, BLOCK_CANDIDATES)
    scores = tl.load(all_scores_ptr + first + candidates, candidates < NUM_CANDIDATES)
    keys = tl.where(candidates < NUM_CANDIDATES, pack_key(scores, candidates), NO_KEY)

    # Node n is the n-th best candidate. The root is none of them, and so is -1.
    nodes = tl.arange(0, BLOCK_SIZE)
    is_drafted = (nodes > 0) & (nodes < SIZE)
    _, best = unpack_key(largest_keys(keys, SIZE - 1, BLOCK_SIZE))
    picked = tl.where(is_drafted, tl.gather(best, tl.maximum(nodes - 1, 0), 0), -1)
    tokens = tl.load(all_tokens_ptr + first + picked, is_drafted, other=tl.load(roots_ptr + row))
    picked_parents = tl.load(all_parents_ptr + first + picked, is_drafted, other=-1)
    parents = tl.argmax((picked_parents[:, None] == picked[None, :]).to(tl.int32), 1)

    ancestors = tl.full(nodes.shape, 1, tl.int64) << nodes
    for _level in range(DEPTH):
        ancestors |= tl.gather(ancestors, parents, 0)
    offsets = row * SIZE + nodes
    tl.store(tokens_ptr + offsets, tokens, nodes < SIZE)
    tl.store(parents_ptr + offsets, tl.where(is_drafted, parents, -1), nodes < SIZE)
    tl.store(ancestors_ptr + offsets, ancestors, nodes < SIZE)


def _select_triton(roots: Tensor, candidates: Candidates, shape: TreeShape) -> Tree:
    num_rows, num_candidates = candidates.tokens.shape
    dtypes = (torch.int32, torch.int32, torch.int64)
    tree = Tree(*(roots.new_empty(num_rows, shape.size, dtype=dtype) for dtype in dtypes))
    _select_kernel[(num_rows,)](
        roots,
        *candidates,
        *tree,
        num_candidates,
        shape.depth,
        shape.size,
        triton.next_power_of_2(num_candidates),
        triton.next_power_of_2(shape.size),
        num_warps=1,  # the search is a chain of reductions, which are fastest inside one warp
    )
    return tree


grow = Op(_grow_triton, _grow_torch)
select = Op(_select_triton, _select_torch)
