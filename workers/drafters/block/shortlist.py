"""Builds a tree from a *shortlist* of tokens for each slot, with no more passes over the logits.

DFlash scores each slot on its own. DFlash 2's selector adds a score for each pair of a parent and
a child, which is computed for the whole shortlists at once.
"""

import torch
from torch import Tensor

from outrider.configs.speculative.block_config import DFlash2Config
from outrider.kernels.speculative.tree import Candidates, grow
from outrider.workers.layers.linear import replicated_linear
from outrider.workers.layers.load_context import LoadContext


class Selector:
    def __init__(self, context: LoadContext, config: DFlash2Config) -> None:
        name, model, rank = "candidate_selector", context.config, config.selector_rank
        self._parents, self._children = (
            context.read(f"{name}.{role}_codebook.weight", (model.vocab_size, rank))
            for role in ("predecessor", "successor")
        )
        self._project = replicated_linear(
            context, f"{name}.hidden_projection", model.hidden_size, rank
        )

    def pair_scores(
        self,
        roots: Tensor,  # [num_rows]
        shortlists: Tensor,  # [num_rows, depth, count]
        hidden: Tensor,  # [num_rows * depth, hidden_size]
    ) -> Tensor:
        """[num_rows, depth, parent, child]. At the first level, every parent is the root."""
        first = roots[:, None, None].expand(-1, 1, shortlists.shape[2])
        parents = self._parents[torch.cat([first, shortlists[:, :-1]], dim=1)]
        context = self._project(hidden).view(*shortlists.shape[:2], 1, -1)
        return (parents * context) @ self._children[shortlists].mT


def grow_from_shortlists(
    shortlists: Tensor,  # [num_rows, depth, count]
    logprobs: Tensor,  # [num_rows, depth, count or 1, count]: of each child, given each parent
    topk: int,
) -> Candidates:
    """While it grows, a node holds its place in its row's shortlists instead of its token."""
    (num_rows, depth, count), device = shortlists.shape, shortlists.device
    best = logprobs.topk(topk)
    places = best.indices + torch.arange(depth, device=device)[:, None, None] * count
    # Row r of these has the children of place r - count. The root's are in any of the first rows.
    children, scores = (
        x.expand(-1, -1, count, -1).flatten(1, 2) for x in (places.int(), best.values)
    )
    candidates = Candidates.empty(num_rows, topk + (depth - 1) * topk**2, device)
    frontier = grow(children[:, 0].contiguous(), scores[:, 0].contiguous(), None, 0, candidates)
    rows = torch.arange(num_rows, device=device)[:, None]
    for level in range(1, depth):
        found = [x[:, count:][rows, frontier.tokens].view(-1, topk) for x in (children, scores)]
        frontier = grow(found[0], found[1], frontier, level, candidates)
    return candidates._replace(tokens=shortlists.flatten(1)[rows, candidates.tokens])
