"""The engine loop: schedule, run, commit. The server, `Engine` and `train-draft` all use it."""

import time

from outrider.cluster.core.coordinator import Coordinator
from outrider.cluster.core.executor import Executor
from outrider.cluster.core.online_training import OnlineTraining
from outrider.cluster.ipc.messages import CoreStatus, EngineCoreOutput, EngineCoreRequest
from outrider.configs.engine import EngineConfig
from outrider.workers.control import (
    Commit,
    ControlCall,
    ControlReply,
    Discard,
    FlushCache,
    Pause,
    WeightVersion,
)


class EngineCore:
    """One replica of the model. It takes and gives token ids, and holds no tensors."""

    def __init__(self, config: EngineConfig, executor: Executor) -> None:
        self._config, self.executor = config, executor
        self.status = CoreStatus(WeightVersion(config.settings.weight_version))
        is_training = config.settings.speculative_online_training
        self.training = OnlineTraining(config, executor.capacity) if is_training else None
        self.reset()

    def reset(self) -> None:
        """Forgets every request, the prefix cache and what the tuner has seen."""
        executor, planner = self.executor, self.training.planner if self.training else None
        executor.drain()
        if planner:
            planner.recorder.discard_recordings()
        self._busy_since = time.thread_time()
        self.coordinator = Coordinator.of(
            self._config, executor.capacity, executor.step_costs, planner
        )

    @property
    def is_idle(self) -> bool:
        return self.coordinator.is_idle

    @property
    def can_train_draft(self) -> bool:
        """Whether online training has a command to run, and now is a time for it."""
        is_free = not (self._is_held or self.coordinator.in_flight)
        return bool(is_free and self.training and self.training.has_work)

    @property
    def _is_held(self) -> bool:
        return bool(self.status.pause_mode or self.status.num_missing or self.status.released)

    def add_request(self, request: EngineCoreRequest) -> None:
        self.coordinator.add(request)

    def abort_request(self, request_id: str) -> None:
        self.coordinator.abort(request_id)

    def flush_cache(self) -> None:
        self.coordinator.flush_cache()

    def control(self, call: ControlCall) -> list[ControlReply]:
        """Runs a command here and then on every rank. Commit the steps in flight first."""
        version, pause_mode, *_ = self.status
        match command := call.command:
            case FlushCache():
                self.flush_cache()
            case Pause():
                if (pause_mode := command.mode) == "retract":
                    self.coordinator.retract()
            case Commit() | Discard(invalidates=True):
                version = command.version if isinstance(command, Commit) else version
                if pause_mode != "in_place":
                    self.coordinator.retract()
                self.flush_cache()
                if self.training:
                    self.training.planner.recorder.on_new_weights()
        replies = self.executor.control(call)
        released = frozenset(tag for reply in replies for tag in reply.released)
        if "kv_cache" in released:
            self.coordinator.retract()
            self.flush_cache()
            if self.training:  # the feature store is released with it
                self.training.planner.forget_texts()
        num_missing = max(reply.num_missing for reply in replies)
        self.status = CoreStatus(version, pause_mode, num_missing, released)
        return replies

    def step(self) -> list[EngineCoreOutput]:
        """Waits for the oldest step and returns its tokens, while the next one runs."""
        self.launch()
        return self.commit()

    def commit(self) -> list[EngineCoreOutput]:
        """Like `step`, but starts no other."""
        host_seconds = time.thread_time() - self._busy_since
        results = self.executor.results()
        self._busy_since = time.thread_time()
        if self.training:
            self.training.on_step()
        return self.coordinator.commit(results, host_seconds)

    def train_draft(self) -> None:
        assert self.training
        if self.training.run_command(self.executor, self.is_idle):
            self.flush_cache()  # its pages hold the old drafter's KV too
            self.coordinator.tuner.expect_hits(1)

    def launch(self) -> list[str]:
        """Starts steps until `MAX_IN_FLIGHT` are running. Returns the requests new to the ranks."""
        started: list[str] = []
        if self.training and self.training.is_due and not self.is_idle:
            if not self.can_train_draft:
                return started  # until the steps in flight have ended
            self.train_draft()
        if self.training and not self.coordinator.in_flight:
            self.training.start_serving()
        while not self._is_held and (plans := self.coordinator.schedule()):
            start = time.thread_time()
            self.executor.launch(plans)
            self._busy_since += time.thread_time() - start  # it may run the step, or wait for one
            for plan in plans:
                started += [*plan.new_grammars, *(request.id for request in plan.new_requests)]
        return started
