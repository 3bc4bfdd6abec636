"""The node budget: a step verifies the likeliest nodes of the whole batch, whoever they belong to.

Only their total is fixed, so the step keeps its tensor shapes and never waits for the host.

A drafter's path probability p is too high for some texts and too low for others. So each request
has an exponent e, and p^e estimates that a node is accepted. After each step, e moves so that those
estimates add up to the draft tokens that were in fact accepted.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from outrider.kernels.speculative.tree import Candidates, Tree

# Of the exponent's log, for each token of error. Low, because most scores are nearly right already,
# and one step's error is mostly chance.
_LEARNING_RATE = 0.03
_MAX_LOG_EXPONENT = 1.5  # in either direction: a request with no nodes would never recover
_LEAST_SCORE = -30.0


@dataclass(frozen=True)
class VerifiedNodes:
    """The first `counts` nodes of each tree, laid end to end in the forward batch."""

    counts: Tensor  # [num_trees] int32, at least the root
    cu_seqlens: Tensor  # [num_trees + 1] int32
    sources: Tensor  # [num_nodes]: each one's index in the flattened trees
    is_verified: Tensor  # [num_trees, width] bool
    indices: Tensor  # [num_trees, width]: in the forward batch, or the root's if it is not there

    @classmethod
    def of(cls, is_verified: Tensor, num_nodes: int) -> "VerifiedNodes":
        counts, nodes = (
            is_verified.sum(1, dtype=torch.int32),
            torch.arange(is_verified.shape[1], device=is_verified.device),
        )
        cu_seqlens = F.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
        sources = is_verified.flatten().int().argsort(descending=True, stable=True)[:num_nodes]
        return cls(
            counts, cu_seqlens, sources, is_verified, cu_seqlens[:-1, None] + nodes * is_verified
        )

    def cut(self, trees: Tree) -> Tree:
        """The other nodes become padding, which is never accepted."""
        return trees._replace(parents=torch.where(self.is_verified, trees.parents, -1))

    def gather(self, by_tree: Tensor) -> Tensor:
        """[num_trees, width] -> [num_nodes]"""
        return by_tree.flatten().index_select(0, self.sources)


class NodeBudget:
    def __init__(self, num_rows: int, width: int, device: torch.device) -> None:
        """It has a last row for padding, as the request table does."""
        # Each node's log p, without the root's. Until a row has its own, earlier nodes go first.
        self._scores = -torch.arange(1.0, width, device=device).repeat(num_rows + 1, 1)
        self._log_exponents = torch.zeros(num_rows + 1, 1, device=device)
        self._scratch_row = num_rows

    def reset(self, rows: Tensor) -> None:
        self._log_exponents.index_fill_(0, rows, 0)

    def store_scores(self, rows: Tensor, candidates: Candidates, width: int) -> None:
        """Those of the nodes that `select` keeps, which are the best in order."""
        scores = F.pad(candidates.scores.nan_to_num(_LEAST_SCORE), (0, width), value=_LEAST_SCORE)
        best = scores.clamp(_LEAST_SCORE, 0).topk(width - 1).values
        self._scores[:, : width - 1].index_copy_(0, rows.long(), best)

    def choose(self, rows: Tensor, trees: Tree, mean_size: int, is_even: bool) -> VerifiedNodes:
        """With `is_even`, every tree gets `mean_size` nodes."""
        (num_trees, width), device = trees.parents.shape, rows.device
        if is_even:
            is_verified = (torch.arange(width, device=device) < mean_size).expand(num_trees, -1)
            return VerifiedNodes.of(is_verified, num_trees * mean_size)
        # They never rise along a row, and the sort is stable, so each tree gets its first nodes.
        chances = F.pad(self._chances(rows, trees).cummin(1).values, (1, 0), value=2.0).flatten()
        best = chances.argsort(descending=True, stable=True)[: num_trees * mean_size]
        is_verified = torch.zeros_like(chances, dtype=torch.bool).index_fill_(0, best, True)
        return VerifiedNodes.of(is_verified.view(num_trees, width), len(best))

    def calibrate(self, rows: Tensor, verified: Tree, accept_lengths: Tensor) -> None:
        """`verified` has only the nodes that were."""
        errors = self._chances(rows, verified).sum(1) - (accept_lengths - 1)
        moved = self._log_exponents.index_select(0, rows) + _LEARNING_RATE * errors[:, None]
        self._log_exponents.index_copy_(
            0, rows.long(), moved.clamp(-_MAX_LOG_EXPONENT, _MAX_LOG_EXPONENT)
        )

    def _chances(self, rows: Tensor, trees: Tree) -> Tensor:
        """That each draft node is accepted: [num_trees, width - 1]."""
        exists = (trees.parents[:, 1:] >= 0) & (rows != self._scratch_row)[:, None]
        scores = self._scores[:, : exists.shape[1]].index_select(0, rows)
        return (scores * self._log_exponents.index_select(0, rows).exp()).exp() * exists
