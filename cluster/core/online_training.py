"""Runs online training's commands on the ranks, within its share of the busy time."""

import logging
import time

from outrider.cluster.core.executor import Executor
from outrider.cluster.scheduler.speculation.online_training import TrainingPlanner
from outrider.configs.engine import EngineConfig
from outrider.workers.control import ControlCall, SwapDraft
from outrider.workers.messages import Capacity

logger = logging.getLogger(__name__)

_MAX_CREDIT = 0.1  # seconds: time that went unused must not become one long stall


class OnlineTraining:
    def __init__(self, config: EngineConfig, capacity: Capacity) -> None:
        store = (capacity.num_feature_pages, config.settings.page_size)
        self.planner = TrainingPlanner(*store, *config.online_training_limits)
        share = config.settings.speculative_online_training_share
        self._per_serving_second = share / (1 - share)
        self._credit, self._serving_since = 0.0, time.monotonic()
        self._has_failed = False

    @property
    def has_work(self) -> bool:
        return not self._has_failed and self.planner.has_work

    @property
    def is_due(self) -> bool:
        """Whether a command should run although requests are waiting."""
        return self._credit > 0 and self.has_work

    def start_serving(self) -> None:
        self._serving_since = time.monotonic()

    def on_step(self) -> None:
        before, self._serving_since = self._serving_since, time.monotonic()
        earned = (self._serving_since - before) * self._per_serving_second
        self._credit = min(self._credit + earned, _MAX_CREDIT)

    def run_command(self, executor: Executor, is_idle: bool) -> bool:
        """Returns whether the drafter was swapped."""
        start, command = time.monotonic(), self.planner.next_command()
        replies, is_swap = executor.control(ControlCall(command)), isinstance(command, SwapDraft)
        if not is_idle:
            self._credit -= time.monotonic() - start
        error = next((reply.error for reply in replies if reply.error), None)
        if error and not is_swap:
            logger.error("Online training has stopped: %s", error)
            self._has_failed = True
            return False
        self.planner.observe(command, (reply.scores for reply in replies if reply.scores))
        if is_swap:
            stats = self.planner.stats
            message = (
                "Swapped in the trained drafter: %.2f tokens a step as a chain, on held-out text"
            )
            logger.info(message, stats.accept_length)
        if error:
            logger.error("The trained drafter serves, but was not saved: %s", error)
        return is_swap
