"""An engine core in this process, with text in and out. `Engine` and the benchmarks drive it."""

from outrider.cluster.core.engine_core import EngineCore
from outrider.cluster.core.executor import Executor
from outrider.cluster.core.multiproc_executor import MultiprocExecutor
from outrider.cluster.core.uniproc_executor import UniprocExecutor
from outrider.cluster.frontend.input_processor import InputProcessor
from outrider.cluster.frontend.output_processor import RequestState
from outrider.cluster.frontend.tokenizer import Tokenizer
from outrider.configs.engine import EngineConfig
from outrider.configs.errors import RequestError
from outrider.workers.control import Command, ControlCall
from outrider.workers.distributed.groups import Groups


class InprocClient:
    def __init__(self, config: EngineConfig, executor: Executor | None = None) -> None:
        tokenizer = Tokenizer.of(config)  # first, so that a broken one fails before weights load
        if executor is None and config.topology.world_size > 1:
            executor = MultiprocExecutor(config)
        self.config, self.executor = config, executor or UniprocExecutor(config, Groups())
        self.input_processor = InputProcessor(config, tokenizer, self.executor.capacity)
        self.core = EngineCore(config, self.executor)
        self._unfinished: dict[str, RequestState] = {}
        self.paused_version: int | None = None  # during a pause, the weights' number at its start

    def reset(self) -> None:
        self.core.reset()
        self._unfinished.clear()

    def add_request(self, state: RequestState) -> None:
        if self.core.status.num_missing:
            raise RequestError("the weights are incomplete: send every tensor again")
        if self.core.status.released:
            raise RequestError("the engine is asleep: call resume_memory_occupation first")
        if self.paused_version is not None:
            raise RequestError("the engine is paused: call continue_generation first")
        state.weight_version = self.core.status.version.name
        self._unfinished[state.request.id] = state
        self.core.add_request(state.request)

    def abort_all(self) -> None:
        """Drops every request, and keeps the prefix cache."""
        while self._unfinished:
            self.core.abort_request(self._unfinished.popitem()[0])

    def settle(self) -> None:
        """Drops every request, and waits for the steps in flight."""
        self.abort_all()
        while self.core.coordinator.in_flight:
            self.core.commit()

    def control(self, command: Command) -> None:
        """Drops every request, and runs a control call."""
        self.settle()
        for reply in self.core.control(ControlCall(command)):
            if reply.error:
                raise RequestError(reply.error)

    def step(self) -> list[RequestState]:
        """Waits for one step, and returns the requests that got tokens from it."""
        extended = []
        for output in self.core.step():
            state = self._unfinished[output.id]
            state.extend(output)
            extended.append(state)
            if state.finish_reason:
                del self._unfinished[output.id]
                if not output.finish_reason:  # a stop string, which the core cannot see
                    self.core.abort_request(output.id)
        return extended
