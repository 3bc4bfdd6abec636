"""Chooses each step's tree shape: the one that is expected to give the most tokens a second.

Step costs are measured at start-up, and grow with the context and with sampling. A step also takes
no less than the host's own work for it. Acceptance is summed up in one number, the *hit rate* of
the drafter's first guess. It gives an accept length for any tree shape (accept_length.py), so what
is seen under one shape predicts all the others. While speculation is off, an occasional *probe*, a
few steps with the smallest tree, keeps the hit rate up to date.
"""

import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from outrider.cluster.scheduler.speculation.accept_length import HIT_RATES, accept_lengths
from outrider.configs.speculative.tree_shape import (
    MAX_IN_FLIGHT,
    NO_SPECULATION,
    TreeShape,
    TreeShapeSet,
)
from outrider.workers.messages import TIMED_LENGTH, StepCost

_PRIOR_HIT_RATE = 0.6
_PREDICTED_HIT_RATE = 0.9  # expected of a request with a predicted output
_PRIOR_TREES = 2  # the prior's weight: low, so that a useless drafter is soon dropped
_NGRAM_PRIOR_TREES = 16  # a text repeats nothing at first
_MEMORY_TREES = 50  # the hit rate averages over about so many trees,
_MEMORY_STEPS = 8  # and over no fewer steps
_SWITCH_GAIN = 1.02  # a wider tree is paid for one step before it is of use
_PROBE_STEPS = 2  # that verify, after those that only draft
_PROBE_WEIGHT = 0.1  # probes are rare, so each must count for more
_PROBE_SHARE = 0.01  # of the time, while speculation is off
_MAX_BACKOFF = 4  # that share halves with each probe that changes nothing, down to this fraction
_CATCH_UP_STEPS = 4  # about what a drafter's catch-up costs, in plain steps: no graph holds it
_MIN_BUDGET_ROWS = 8  # fewer have too little to trade
_HOST_STEPS = 15  # the host's time is the median of so many


class Load(NamedTuple):
    """One attention group's running requests."""

    num_rows: int
    num_tokens: int = 0  # in their contexts
    num_stored_tokens: int = 0  # the same, with a shared prefix counted once
    needs_even_trees: bool = False  # as penalties, grammars and logprobs do
    num_sampled_rows: int = 0  # the others are greedy


class TreeShapeTuner:
    def __init__(
        self,
        tree_shapes: TreeShapeSet,
        costs: Sequence[StepCost],
        num_microbatches: int = 1,  # the steps in which every request is verified once
        is_ngram: bool = False,
    ) -> None:
        self._tree_shapes = tree_shapes
        self.shape, self.hit_rate = tree_shapes.largest, _PRIOR_HIT_RATE
        if tree_shapes.is_fixed:
            return
        max_rows = tree_shapes.max_rows
        self._probe_shape = list(max_rows)[1]
        # By shape, then by hit rate and by batch size. Lists are quicker to index than arrays.
        self._lengths = {s: accept_lengths(s) for s in max_rows}
        self._seconds = {s: _cost_by_rows(costs, s, max_rows[s]) for s in max_rows}
        self._slopes = {c.shape: (c.arithmetic_seconds, c.read_seconds) for c in costs}
        self._sampling_seconds = {c.shape: c.sampling_seconds for c in costs}
        self._host_seconds = deque([0.0] * _HOST_STEPS, _HOST_STEPS)
        # Of the last steps, which drafted the trees that the next one verifies.
        self._recent_shapes = deque([NO_SPECULATION] * num_microbatches, num_microbatches)
        self._num_trees_seen = _NGRAM_PRIOR_TREES if is_ngram else _PRIOR_TREES
        self._probe_steps, self._probe_steps_left = _PROBE_STEPS + num_microbatches, 0
        self._probe_budget, self._backoff = 0.0, 1  # the budget is in seconds

    def choose(self, load: Load) -> TreeShape:
        """The next step's shape. It sets only `shape`, since that step may turn out empty."""
        if self._tree_shapes.is_fixed:
            return self.shape
        rate = round(self.hit_rate * (len(HIT_RATES) - 1))
        can_share = load.num_rows >= _MIN_BUDGET_ROWS and not load.needs_even_trees
        host_seconds = statistics.median(self._host_seconds)
        speeds = {
            shape: self._lengths[shape][rate] / max(self._device_seconds(shape, load), host_seconds)
            for shape, max_rows in self._tree_shapes.max_rows.items()
            if load.num_rows <= max_rows and (can_share or not shape.max_size)
        }
        if self.shape in speeds:
            speeds[self.shape] *= _SWITCH_GAIN
        self.shape = max(speeds, key=speeds.__getitem__)
        if self.shape == NO_SPECULATION and self._probe_steps_left and self._probe_shape in speeds:
            return self._probe_shape
        return self.shape

    def choose_plain(self) -> TreeShape:
        """The shape when no request speculates. A fixed shape stays: it has the only graphs."""
        if not self._tree_shapes.is_fixed:
            self.shape = NO_SPECULATION
        return self.shape

    def expect_hits(self, num_requests: int) -> None:
        """One of so many requests has a predicted output, and need not wait for a probe."""
        self.hit_rate += max(_PREDICTED_HIT_RATE - self.hit_rate, 0) / num_requests

    def observe(
        self, shape: TreeShape, num_trees: int, num_tokens: int, caught_up: bool = False
    ) -> bool:
        """Takes every step's result, in order. True if its trees were drafted in its own shape."""
        if self._tree_shapes.is_fixed:
            return shape.depth > 0
        has_full_trees = all(shape == earlier for earlier in self._recent_shapes)
        self._recent_shapes.append(shape)
        if shape == NO_SPECULATION:
            self._grow_probe_budget(num_trees)
            return False
        if has_full_trees and num_trees:
            self._update_hit_rate(shape, num_trees, num_tokens)
        if self.shape != NO_SPECULATION:
            self._backoff = 1
        elif caught_up:
            self._probe_budget -= _CATCH_UP_STEPS * self._seconds[NO_SPECULATION][1]
        if num_trees or not caught_up:  # a probe waits for a drafter that is still behind
            self._probe_steps_left = max(self._probe_steps_left - 1, 0)
        return has_full_trees

    def observe_host(self, seconds: float) -> None:
        """Takes the time that the engine core's thread worked for a decode step."""
        if not self._tree_shapes.is_fixed:
            self._host_seconds.append(seconds)

    def _device_seconds(self, shape: TreeShape, load: Load) -> float:
        (arithmetic, read), num_timed = self._slopes[shape], load.num_rows * TIMED_LENGTH
        attention = max(
            arithmetic * (load.num_tokens - num_timed), read * load.num_stored_tokens, 0
        )
        sampling = self._sampling_seconds[shape] * load.num_sampled_rows
        return self._seconds[shape][load.num_rows] + attention + sampling

    def _update_hit_rate(self, shape: TreeShape, num_trees: int, num_tokens: int) -> None:
        self._num_trees_seen += num_trees
        steady_weight = min(num_trees / _MEMORY_TREES, 1 / _MEMORY_STEPS)
        weight = max(steady_weight, num_trees / self._num_trees_seen)
        weight = max(weight, _PROBE_WEIGHT) if self._probe_steps_left else weight
        # Averaged as accept lengths: their mean is what counts, and the model is not linear.
        lengths = self._lengths[shape]
        length = float(np.interp(self.hit_rate, HIT_RATES, lengths))
        length += weight * (num_tokens / num_trees - length)
        self.hit_rate = float(np.interp(length, lengths, HIT_RATES))

    def _grow_probe_budget(self, num_rows: int) -> None:
        plain, probe = self._seconds[NO_SPECULATION], self._seconds[self._probe_shape]
        if num_rows < len(probe) and not self._probe_steps_left:
            self._probe_budget += plain[num_rows] * _PROBE_SHARE / self._backoff
            num_steps = self._probe_steps + MAX_IN_FLIGHT - 1  # some start before its end is seen
            if self._probe_budget >= num_steps * (probe[num_rows] - plain[num_rows]):
                self._probe_budget, self._probe_steps_left = 0.0, self._probe_steps
                self._backoff = min(2 * self._backoff, _MAX_BACKOFF)


def _cost_by_rows(costs: Sequence[StepCost], shape: TreeShape, max_rows: int) -> list[float]:
    rows, seconds = zip(*((c.num_rows, c.seconds) for c in costs if c.shape == shape), strict=True)
    return np.interp(range(max_rows + 1), rows, seconds).tolist()
