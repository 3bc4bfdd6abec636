"""The interface between the engine loop and the ranks, wherever those run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from outrider.workers.control import ControlCall, ControlReply
from outrider.workers.messages import Capacity, StepCost, StepPlan, StepResult


class Executor(ABC):
    """Runs steps in order. Plans and results come as lists, with one for each attention group."""

    capacity: Capacity
    step_costs: Sequence[StepCost]

    @abstractmethod
    def launch(self, plans: Sequence[StepPlan]) -> None:
        """Starts a step, and does not wait for the device."""

    @abstractmethod
    def results(self) -> list[StepResult]:
        """Waits for the oldest step in flight."""

    @abstractmethod
    def control(self, call: ControlCall) -> list[ControlReply]:
        """Waits for every rank's reply. No step may be in flight."""

    @abstractmethod
    def drain(self) -> None:
        """Drops the results of all steps in flight."""
