"""A rank's main loop: launch each plan as it arrives, and send each result once it is done."""

import gc
from collections import deque
from typing import Protocol

from outrider.configs.errors import OutriderError
from outrider.configs.speculative.tree_shape import MAX_IN_FLIGHT
from outrider.workers.batch.async_output import LaunchedStep
from outrider.workers.control import ControlCall, ControlReply, DraftScores
from outrider.workers.messages import StepPlan, StepResult
from outrider.workers.worker import Worker


class CoreChannel(Protocol):
    """The rank's connection to its engine core."""

    def send(self, message: StepResult | ControlReply, /) -> None: ...
    def recv(self) -> StepPlan | ControlCall: ...
    def poll(self) -> bool: ...


def run_worker_loop(worker: Worker, core: CoreChannel, is_leader: bool) -> None:
    """Only an attention group's leader sends results, since its other ranks have the same."""
    gc.freeze()  # a full collection over torch's objects would take as long as many steps
    launched: deque[LaunchedStep] = deque()
    # With one step running, either its result or the next plan may come first, so this spins.
    while True:
        if launched and (len(launched) == MAX_IN_FLIGHT or launched[0].is_done()):
            core.send(launched.popleft().result())
        elif not launched or core.poll():
            message = core.recv()
            if isinstance(message, ControlCall):
                core.send(answer_call(worker, message))
            elif is_leader:
                launched.append(worker.launch(message))
            else:
                worker.launch(message)


def answer_call(worker: Worker, call: ControlCall) -> ControlReply:
    """An `OutriderError` is a refusal. Any other fails the replica, whose state is then unknown."""
    try:
        value, refusal = worker.control(call.command), None
    except OutriderError as error:
        value, refusal = None, str(error)
    if isinstance(value, DraftScores):
        return ControlReply(scores=value)
    released = frozenset(worker.memory_saver.released)
    return ControlReply(value, refusal, len(worker.weights.missing), released=released)
