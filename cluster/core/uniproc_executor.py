"""The executor for a single rank in this process."""

from collections import deque
from collections.abc import Sequence

from outrider.cluster.core.executor import Executor
from outrider.configs.engine import EngineConfig
from outrider.workers.batch.async_output import LaunchedStep
from outrider.workers.control import ControlCall, ControlReply
from outrider.workers.distributed.groups import Groups
from outrider.workers.loop import answer_call
from outrider.workers.messages import StepPlan, StepResult
from outrider.workers.profiling.step_costs import step_costs
from outrider.workers.worker import Worker


class UniprocExecutor(Executor):
    def __init__(self, config: EngineConfig, groups: Groups, local_world_size: int = 1) -> None:
        self.worker = Worker(config, groups, local_world_size)
        self.capacity, self.step_costs = self.worker.capacity, step_costs(self.worker, config)
        self._launched: deque[LaunchedStep] = deque()

    def launch(self, plans: Sequence[StepPlan]) -> None:
        self._launched.append(self.worker.launch(plans[0]))

    def results(self) -> list[StepResult]:
        return [self._launched.popleft().result()]

    def control(self, call: ControlCall) -> list[ControlReply]:
        return [answer_call(self.worker, call)]

    def drain(self) -> None:
        self._launched.clear()
