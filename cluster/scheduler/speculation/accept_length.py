"""Predicts any tree shape's accept length from the *hit rate* of the drafter's first guess.

A drafter is sure of some texts and tokens and unsure of others, and its scores say which. A dynamic
tree gains from that, and a node budget gains again. So this grows a sample of trees as a drafter
would, each node with a hit rate of its own, and adds up the chances of the nodes that are verified.

The spreads and the decay are fitted to the trees of an EAGLE-3 head and of a standalone draft,
replayed at many shapes, on code, prose and foreign text at temperatures from 0 to 1.3. They stand
in for the n-gram branch too, which fitted no better with a term of its own.
"""

from functools import cache
from statistics import NormalDist

import numpy as np

from outrider.configs.speculative.tree_shape import TreeShape

HIT_RATES = np.linspace(0, 1, 51)

# The standard deviations of a hit rate's log-odds: between trees, and between the nodes of one.
_TREE_SPREAD, _NODE_SPREAD = 1.0, 1.5
_RANK_DECAY = 0.4  # each further guess is right in a smaller share of the cases that are left
_NUM_TREES = 256
_MEAN_LOG_ODDS = np.array([-np.inf, *np.linspace(-7, 7, 29), np.inf], np.float32)
_ONE_GUESS = TreeShape(1, 1, 2)


@cache
def accept_lengths(shape: TreeShape) -> tuple[float, ...]:
    """Tokens a step at each of `HIT_RATES`. They never fall, so a length gives a hit rate back."""
    return tuple(np.interp(HIT_RATES, _lengths(_ONE_GUESS) - 1, _lengths(shape)).tolist())


def _lengths(shape: TreeShape) -> np.ndarray:
    """[num_means]: tokens a step at each of `_MEAN_LOG_ODDS`."""
    chances = _best(_candidate_chances(shape), shape.width)
    if shape.max_size:
        chances = _best(chances.reshape(len(chances), 1, -1), _NUM_TREES * shape.size)
    return np.maximum.accumulate(chances.sum((1, 2), np.float64)) / _NUM_TREES


def _candidate_chances(shape: TreeShape) -> np.ndarray:
    """That the root and each drafted node is accepted: [num_means, num_trees, num_candidates]."""
    # Shuffled quantiles have less sampling error than random draws.
    quantiles = map(NormalDist().inv_cdf, (np.arange(_NUM_TREES) + 0.5) / _NUM_TREES)
    normal, rng = np.fromiter(quantiles, np.float32), np.random.default_rng(0)
    by_tree = (_MEAN_LOG_ODDS[:, None] + _TREE_SPREAD * normal)[..., None]
    shares = np.arange(1, shape.topk + 1, dtype=np.float32) ** -_RANK_DECAY
    levels = [np.ones_like(by_tree)]
    for _ in range(shape.depth):
        frontier = levels[-1][..., : shape.topk]  # [num_means, num_trees, num_expanded]
        by_node = np.stack([rng.permutation(normal) for _ in range(frontier.shape[-1])], 1)
        hit_rates = 1 / (1 + np.exp(-(by_tree + _NODE_SPREAD * by_node)))
        hits = hit_rates[..., None] * shares  # of each child, if the guesses before it have missed
        hits[..., 1:] *= np.cumprod(1 - hits, -1)[..., :-1]
        children = (frontier[..., None] * hits).reshape(len(hits), _NUM_TREES, -1)
        levels.append(_best(children, shape.width))
    return np.concatenate(levels, -1)


def _best(chances: np.ndarray, count: int) -> np.ndarray:
    """The greatest along the last axis, in order."""
    return -np.sort(-chances)[..., :count]
