"""DFlash 2's selector: a score for each pair of a parent and a child in two slots' shortlists."""

import torch
from torch import Tensor

from outrider.configs.speculative.block_config import DFlash2Config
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
