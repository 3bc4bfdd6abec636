"""Accepts a set number of tokens a step, whatever was drafted, to time random weights.

The output is then not the model's, so only `--load-format dummy` may use it.
"""

import torch
from torch import Tensor

from outrider.kernels.speculative.accept import Accepted
from outrider.kernels.speculative.tree import Tree

_PRECISION = 1000


def simulate_accept(
    sampled: Tensor,  # [num_rows, tree_size] int32
    tree: Tree,
    max_accept_length: int,
    lengths: Tensor,  # [num_rows], before this step
    mean: float,
) -> Accepted:
    # Each step ends at the next multiple of `mean`, which gives a fraction with no state.
    stride, lengths = round(min(mean, max_accept_length) * _PRECISION), lengths.long()
    end = (lengths * _PRECISION // stride + 1) * stride
    wanted = (end + _PRECISION - 1) // _PRECISION - lengths
    num_nodes = 1 + (tree.parents[:, 1:] >= 0).sum(1)  # one, for a row that does not speculate
    counts = torch.minimum(wanted, num_nodes).clamp(max=max_accept_length)[:, None]
    # The last nodes, so that their KV has to move, as a real path's does.
    places = torch.arange(max_accept_length, device=sampled.device)
    nodes = (num_nodes[:, None] - counts + places) * ((places > 0) & (places < counts))
    return Accepted(nodes.int(), sampled.gather(1, nodes), counts[:, 0].int())
