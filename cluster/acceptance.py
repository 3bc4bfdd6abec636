"""Warns once if next to nothing is accepted: a wrong draft shows in no output."""

import logging
from collections.abc import Sequence

from ..configs.engine import EngineConfig

logger = logging.getLogger(__name__)

_POOR_SHARE = 0.2  # of trees from which anything is accepted
_CAUSES = (
    "The draft may be for another model or fine-tune, or for other text than this; the prompts may "
    "lack the chat template, or be longer than those it was trained on; or its config may name the "
    "wrong taps or RoPE base (see --speculative-draft-rope-theta)"
)


class AcceptanceWatch:
    def __init__(self, config: EngineConfig) -> None:
        draft = config.draft
        self._is_watching = draft is not None and config.settings.load_format != "dummy"
        self._num_trees = self._num_hits = self._num_tokens = 0
        # Few, since self-tuning soon stops trying.
        self._min_trees, self._causes = 24, _CAUSES
        if draft and draft.algorithm == "NGRAM":  # a text repeats nothing at first
            self._min_trees, self._causes = 1000, "NGRAM helps only where the output repeats text"

    def observe(self, runs: Sequence[Sequence[int]]) -> None:
        """Takes the runs of trees that were drafted whole."""
        if not self._is_watching:
            return
        self._num_trees += len(runs)
        self._num_hits += sum(len(run) > 1 for run in runs)
        self._num_tokens += sum(map(len, runs))
        if self._num_trees >= self._min_trees and self._num_hits < _POOR_SHARE * self._num_trees:
            self._is_watching = False
            mean = self._num_tokens / self._num_trees
            logger.warning("Speculation gives only %.2f tokens a step. %s", mean, self._causes)
