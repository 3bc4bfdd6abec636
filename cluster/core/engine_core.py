"""The engine loop: schedule, run, commit. The server, `Engine` and `train-draft` all use it."""

from outrider.cluster.core.coordinator import Coordinator
from outrider.cluster.core.executor import Executor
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
        self.executor = executor
        self.coordinator = Coordinator.of(config, executor.capacity, executor.step_costs)
        self.status = CoreStatus(WeightVersion(config.settings.weight_version))

    @property
    def is_idle(self) -> bool:
        return self.coordinator.is_idle

    def add_request(self, request: EngineCoreRequest) -> None:
        self.coordinator.add(request)

    def abort_request(self, request_id: str) -> None:
        self.coordinator.abort(request_id)

    def flush_cache(self) -> None:
        self.coordinator.flush_cache()

    def control(self, call: ControlCall) -> list[ControlReply]:
        """Runs a command here and then on every rank. Commit the steps in flight first."""
        version, pause_mode, _ = self.status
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
        replies = self.executor.control(call)
        self.status = CoreStatus(version, pause_mode, max(each.num_missing for each in replies))
        return replies

    def step(self) -> list[EngineCoreOutput]:
        """Waits for the oldest step and returns its tokens, while the next one runs."""
        self.launch()
        return self.commit()

    def commit(self) -> list[EngineCoreOutput]:
        """Like `step`, but starts no other."""
        return self.coordinator.commit(self.executor.results())

    def launch(self) -> list[str]:
        """Starts steps until `MAX_IN_FLIGHT` are running. Returns the requests new to the ranks."""
        started: list[str] = []
        is_held = self.status.pause_mode or self.status.num_missing
        while not is_held and (plans := self.coordinator.schedule()):
            self.executor.launch(plans)
            for plan in plans:
                started += [*plan.new_grammars, *(request.id for request in plan.new_requests)]
        return started
