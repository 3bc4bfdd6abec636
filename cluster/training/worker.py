"""One rank of a training run. It generates conversations, and then trains on them."""

import gc
import re
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from outrider.cluster.core.engine_core import EngineCore
from outrider.cluster.core.gc_freeze import frozen_heap
from outrider.cluster.core.uniproc_executor import UniprocExecutor
from outrider.cluster.ipc.messages import EngineCoreRequest
from outrider.configs.engine import EngineConfig
from outrider.configs.errors import OutriderError
from outrider.configs.speculative.trainable import head_config
from outrider.configs.training import TrainingSettings
from outrider.workers.distributed.groups import Groups
from outrider.workers.messages import TrainingSample
from outrider.workers.training.loss import EvalResult
from outrider.workers.training.trainer import Trainer
from outrider.workers.training.vocabulary import most_used

Result = TypeVar("Result")

# Triton and cuBLAS raise a plain RuntimeError. Later lines are advice on debugging kernels.
_GPU_FAULT = re.compile(r"(CUDA error|Triton Error \[CUDA\]): .*")


class TrainingGroup(Protocol):
    """The ranks of a run. `call` runs a `TrainingWorker` method on each, and lists the results."""

    def call(self, method: Callable[..., Result], *arguments: Any) -> list[Result]: ...


class TrainingWorker:
    def __init__(self, config: EngineConfig, groups: Groups, local_world_size: int = 1) -> None:
        """Each attention group of `groups` is one data-parallel replica of the target."""
        tp_group = groups.attention
        self._config, self._world, self._local_world_size = config, groups.world, local_world_size
        self._replica = Groups(world=tp_group, attention=tp_group, mlp=tp_group)
        self._executor: UniprocExecutor | None = None

    def call(self, method: Callable[..., Result], *arguments: Any) -> list[Result]:
        """Makes this a `TrainingGroup` of one rank. A Ray actor's calls come through here too."""
        try:
            return [method(self, *arguments)]
        except RuntimeError as error:
            if not (cause := _GPU_FAULT.search(str(error))):
                raise
            raise OutriderError(
                f"the GPU failed ({cause[0]}): the same command resumes from the last checkpoint"
            ) from None

    def max_length(self) -> int:
        return self._get_executor().capacity.max_length

    @frozen_heap()
    def generate(self, requests: Sequence[EngineCoreRequest]) -> dict[str, list[int]]:
        """Runs this replica's share of the requests, and returns their tokens by request id."""
        executor, size = self._get_executor(), self._replica.world.size
        own = requests[self._world.rank // size :: self._world.size // size]
        # Every rank runs its own engine core. Scheduling reads no clock, so their plans agree.
        core = EngineCore(self._config, executor)
        tokens: dict[str, list[int]] = {request.id: [] for request in own}
        unsent, max_running = deque(own), self._config.max_running_requests
        while unsent or not core.is_idle:
            # Requests are added in waves, because a step with many prefills fits no CUDA graph.
            room = max_running - core.coordinator.schedulers[0].num_requests
            for _ in range(min(room, len(unsent)) if room >= max_running // 4 else 0):
                core.add_request(unsent.popleft())
            for output in core.step():
                tokens[output.id] += output.tokens
        return tokens if self._replica.world.rank == 0 else {}

    def check_saved_drafter(self) -> None:
        """Loads the drafter that training will start from, and lets it go."""
        Trainer.of_saved_drafter(self._config, self._replica, self._world)
        self._free_memory()

    def load_saved_drafter(self) -> None:
        """Frees the engine, and loads that drafter as it was saved. `init_trainer` follows."""
        self._free_memory()
        self._trainer = Trainer.of_saved_drafter(self._config, self._replica, self._world)

    def init_trainer(
        self,
        settings: TrainingSettings,
        token_uses: np.ndarray,  # [vocab_size], in the corpus
        sample: list[TrainingSample],
        state: bytes | None,
    ) -> None:
        """Readies the trainer for its first step: from `state`, or else from a sample batch."""
        config, groups = self._config, (self._replica, self._world)
        if config.draft:
            self._trainer.fit_vocabulary(token_uses)
        else:
            self._free_memory()
            size = head_config(config.model, settings.draft_vocab_size).draft_vocab_size
            size = size if settings.algorithm == "EAGLE3" else config.model.vocab_size
            vocabulary = most_used(token_uses, size)
            self._trainer = Trainer.of_new_drafter(config, *groups, settings, vocabulary)
        if state:
            self._trainer.restore(state)
        else:
            self._trainer.initialize(sample, is_new=not config.draft)

    def train_steps(self, steps: Sequence[tuple[Sequence[TrainingSample], float]]) -> list[float]:
        return self._trainer.train_steps(steps)

    def evaluate(self, batches: Sequence[Sequence[TrainingSample]]) -> EvalResult:
        return self._trainer.evaluate(batches)

    def state(self) -> bytes | None:
        return self._trainer.state()

    def export(self) -> dict[str, bytes]:
        return self._trainer.export()

    def _free_memory(self) -> None:
        self._executor = None
        gc.collect()
        torch.cuda.empty_cache()

    def _get_executor(self) -> UniprocExecutor:
        if self._executor is None:
            self._executor = UniprocExecutor(self._config, self._replica, self._local_world_size)
        return self._executor
