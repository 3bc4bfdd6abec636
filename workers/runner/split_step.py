"""A step split in two at the target's logits, so that the host can change them before sampling."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from outrider.workers.batch.input_batch import InputBatch, pack_dummy
from outrider.workers.batch.step_output import FinishedStep, Logits
from outrider.workers.messages import StepSize
from outrider.workers.runner.cuda_graphs import GraphPool
from outrider.workers.runner.model_runner import ModelRunner


class EagerSplitStep:
    def __init__(self, runner: ModelRunner, inputs: InputBatch) -> None:
        self._runner, self._inputs = runner, inputs

    def verify(self) -> Logits:
        self._verified = self._runner.verify(self._inputs, is_split=True)
        return self._verified.logits

    def finish(self) -> FinishedStep:
        return self._runner.finish(self._inputs, self._verified)


class GraphSplitStep:
    """Two CUDA graphs; no other may run between them. Fill `packed` before each `verify`."""

    def __init__(self, runner: ModelRunner, size: StepSize, pool: GraphPool) -> None:
        self.packed = pack_dummy(size, runner.requests)
        eager = EagerSplitStep(runner, InputBatch.unpack(self.packed, size))
        self._verify_graph, logits = pool.capture(eager.verify)
        self._finish_graph, self._finished = pool.capture(eager.finish)
        self._logits = Logits._make(x if x is None else _weak_view(x) for x in logits)

    def verify(self) -> Logits:
        self._verify_graph.replay()
        return self._logits

    def finish(self) -> FinishedStep:
        self._finish_graph.replay()
        return self._finished


SplitStep = EagerSplitStep | GraphSplitStep


@dataclass(frozen=True)
class _Memory:
    __cuda_array_interface__: dict[str, Any]


def _weak_view(x: Tensor) -> Tensor:
    """A view that does not own its memory, so that later graphs can reuse the logits' room."""
    assert x.is_contiguous()
    layout = {"shape": (x.nbytes,), "typestr": "|u1", "data": (x.data_ptr(), False), "version": 2}
    return torch.as_tensor(_Memory(layout), device=x.device).view(x.dtype).view(x.shape)
