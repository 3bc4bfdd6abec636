"""Grows EAGLE-2's dynamic tree a level at a time, from any drafter's logits."""

from collections.abc import Callable

from torch import Tensor

from outrider.configs.speculative.tree_shape import TreeShape
from outrider.kernels.speculative.tree import Candidates, Frontier, grow
from outrider.workers.drafters.base import Roots
from outrider.workers.layers.embedding import ParallelLMHead
from outrider.workers.messages import Filters
from outrider.workers.sampling.sampler import sample


def grow_tree(
    roots: Roots,
    shape: TreeShape,
    lm_head: ParallelLMHead,
    root_logits: Tensor,  # [num_rows, this rank's shard of the draft's vocabulary]
    logits_of: Callable[[Frontier, int], Tensor],  # of the nodes at a level, from 1: `topk` a row
) -> Candidates:
    """Each guess is made with the noise that the target will sample with at its position."""
    # A tree's siblings cover for a guess that the filters rule out, and would be cut with it.
    filters = roots.filters if shape.topk == 1 else Filters.NONE

    def children(logits: Tensor, rows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        best = sample(lm_head, logits, rows, positions, roots.sampling, shape.topk, filters)
        return best.tokens, best.logprobs

    candidates = Candidates.empty(len(roots.rows), shape.num_candidates - 1, root_logits.device)
    frontier = grow(*children(root_logits, roots.rows, roots.positions + 1), None, 0, candidates)
    rows, positions = (x.repeat_interleave(shape.topk) for x in (roots.rows, roots.positions))
    for level in range(1, shape.depth):
        found = children(logits_of(frontier, level), rows, positions + (level + 1))
        frontier = grow(*found, frontier, level, candidates)
    return candidates
