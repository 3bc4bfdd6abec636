"""The router's loop and a rank's in one process, a step at a time."""

from collections import deque

from ..configs.engine import EngineConfig
from ..workers.costs import step_costs
from ..workers.group import Group
from ..workers.worker import LaunchedStep, Worker
from .completion import Completion, Intake
from .scheduler import Limits, Scheduler
from .tokenizer import Tokenizer
from .tuner import Tuner


class Runtime:
    def __init__(self, config: EngineConfig) -> None:
        tokenizer = Tokenizer(config.folder, config.settings.trust_remote_code)
        self.config = config
        self.worker = Worker(config, Group())
        self.intake = Intake(config, tokenizer, self.worker.capacity.max_length)
        self._costs = step_costs(self.worker, config)
        self.reset()

    def reset(self) -> None:
        """Forgets every request, the prefix cache and what the tuner has seen."""
        limits = Limits.of(self.config, self.worker.capacity.num_pages)
        self.scheduler = Scheduler(limits, Tuner(self.config.menu, self._costs))
        self._launched: deque[LaunchedStep] = deque()
        self._unfinished: dict[str, Completion] = {}

    def submit(self, completion: Completion) -> None:
        self._unfinished[completion.request.id] = completion
        self.scheduler.add(completion.request)

    def advance(self) -> list[Completion]:
        """Waits for one step, and returns the completions that it extended."""
        while plan := self.scheduler.schedule():
            self._launched.append(self.worker.launch(plan))
        extended = []
        for output in self.scheduler.commit(self._launched.popleft().result()):
            completion = self._unfinished[output.id]
            completion.extend(output)
            extended.append(completion)
            if completion.finish_reason:
                del self._unfinished[output.id]
                if not output.finish_reason:
                    self.scheduler.abort(output.id)
        return extended
