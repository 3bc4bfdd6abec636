"""The executor for ranks in other processes: Ray actors, or `MultiprocExecutor`'s children."""

from collections.abc import Sequence
from typing import Any

import msgspec
import zmq

from outrider.cluster.core.executor import Executor
from outrider.cluster.ipc.transport import Channel, Endpoint, open_dealer
from outrider.configs.topology import Topology
from outrider.workers.control import ControlCall, ControlReply
from outrider.workers.messages import Capacity, StepCost, StepPlan, StepResult


class RemoteExecutor(Executor):
    """Sends each rank its attention group's plan. One rank of each group sends the result."""

    def __init__(
        self,
        topology: Topology,
        endpoints: Sequence[Endpoint],  # by rank
        capacity: Capacity,
        step_costs: Sequence[StepCost],
    ) -> None:
        self.capacity, self.step_costs, self.context = capacity, step_costs, zmq.Context()
        self._ranks = [
            Channel[Any](open_dealer(self.context, each), StepResult | ControlReply)
            for each in endpoints
        ]
        for rank, endpoint in zip(self._ranks, endpoints, strict=True):
            rank.socket.connect(endpoint.address)
        self._groups = [topology.group_of(rank) for rank in range(topology.world_size)]
        self.leaders = [self._ranks[rank] for rank in topology.leaders]
        self._num_in_flight = 0

    def launch(self, plans: Sequence[StepPlan]) -> None:
        encoded = [msgspec.msgpack.encode(plan) for plan in plans]
        for rank, group in zip(self._ranks, self._groups, strict=True):
            rank.socket.send(encoded[group])
        self._num_in_flight += 1

    def results(self) -> list[StepResult]:
        results = [leader.recv() for leader in self.leaders]
        self._num_in_flight -= 1
        return results

    def control(self, call: ControlCall) -> list[ControlReply]:
        assert not self._num_in_flight
        for rank in self._ranks:
            rank.send(call)
        return self._replies()

    def drain(self) -> None:
        while self._num_in_flight:
            self.results()

    def _replies(self) -> list[ControlReply]:
        return [rank.recv() for rank in self._ranks]
