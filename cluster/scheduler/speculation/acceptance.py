"""Counts how much of each tree is accepted, for the metrics and to warn of a wrong drafter.

A wrong drafter changes no output and only costs speed, so nothing else would show it.
"""

import logging
from collections import Counter, deque
from collections.abc import Sequence

from outrider.configs.speculative.resolve import Draft
from outrider.configs.speculative.tree_shape import TreeShape

logger = logging.getLogger(__name__)

_MIN_HIT_RATE = 0.2  # the share of trees with any draft token accepted, under which it warns
# The trees that a warning needs, and how many of the latest it judges. The first is low, since
# self-tuning soon stops trying. The second is higher, so that one hard passage does not warn.
_TREES = (24, 200)
_NGRAM_TREES = (1000, 1000)  # a text repeats nothing at first


class AcceptanceStats:
    def __init__(self, draft: Draft | None = None) -> None:
        """`draft` is the drafter to warn of, once."""
        self.num_trees_by_depth = Counter[int]()
        self.num_trees_by_accepted = Counter[int]()  # by the number of draft tokens accepted
        self._draft = draft
        self._min_trees, window = _NGRAM_TREES if draft and draft.algorithm == "NGRAM" else _TREES
        self._recent = deque[int](maxlen=window)

    def observe(self, shape: TreeShape, accept_lengths: Sequence[int]) -> None:
        num_accepted = [length - 1 for length in accept_lengths]  # one token is the target's own
        self.num_trees_by_depth[shape.max_accept_length - 1] += len(num_accepted)
        self.num_trees_by_accepted.update(num_accepted)
        if self._draft is None:
            return
        self._recent.extend([count if count > 0 else 0 for count in num_accepted])
        num_trees = len(self._recent)
        num_hits = num_trees - self._recent.count(0)
        if num_trees >= self._min_trees and num_hits < _MIN_HIT_RATE * num_trees:
            mean, causes = 1 + sum(self._recent) / num_trees, _likely_causes(self._draft)
            logger.warning("Speculation gives only %.2f tokens a step. %s", mean, causes)
            self._draft = None


def _likely_causes(draft: Draft) -> str:
    if draft.plugin:
        return f"{draft.algorithm} may not suit this model or this text"
    if draft.algorithm == "NGRAM":
        return "NGRAM helps only where the output repeats text"
    causes = (
        "The draft may be for another model or fine-tune, or for other text than this; the "
        "temperature may be high; the prompts may lack the chat template, or be longer than those "
        "it was trained on"
    )
    if draft.algorithm == "STANDALONE":
        return causes
    fields = "aux layers or RoPE base" if draft.algorithm == "EAGLE3" else "RoPE base"
    flag = "--speculative-draft-rope-theta"
    return f"{causes}; or its config may name the wrong {fields} (see {flag})"
