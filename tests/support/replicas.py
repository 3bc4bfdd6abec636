"""The API's real client of the replicas, against a model of them."""

import contextlib
import math
from types import SimpleNamespace
from unittest import mock

from outrider.cluster.frontend.output_processor import RequestState
from outrider.cluster.ipc.messages import Abort, CoreStatus, EngineCoreOutputs, EngineCoreRequest
from outrider.cluster.metrics.request_stats import RequestStats
from outrider.cluster.routing import replica_pool
from outrider.cluster.routing.client import EngineClient
from outrider.cluster.scheduler.request import SequenceState
from outrider.configs.sampling_params import SamplingParams
from outrider.configs.text.reasoning_formats import THINK_TAGS
from outrider.workers.control import WeightVersion
from outrider.workers.messages import SamplerParams

TOKENIZER = SimpleNamespace(
    special_ids=frozenset(),
    reasoning_format=THINK_TAGS,
    token_bytes=lambda _: b"x",
    join_bytes=lambda tokens: b"x" * len(tokens),
)


def new_state(name, length=60, prompt=(0,)):
    request = EngineCoreRequest(name, list(prompt), SamplerParams(0), length)
    return RequestState(request, SamplingParams(), TOKENIZER)


class FakeReplica:
    """Stands in for the socket and the engine core behind it. Each token is its own position."""

    def __init__(self, _context, report):
        self.report, self.is_connected, self.is_listed, self.running = report, False, True, {}
        self.status = CoreStatus(WeightVersion("default"))

    def send(self, message):
        if isinstance(message, Abort):
            self.running.pop(message.id, None)
        else:
            self.running[message.id] = SequenceState.of(message)

    def close(self):
        pass


class Cluster:
    def __init__(self, num_replicas, num_requests, length=60, num_choices=1, rank=None):
        self.pool = replica_pool.ReplicaPool("model", 100, is_shared=rank is not None)
        self.stats = RequestStats(False)
        self.client = EngineClient(self.pool, None, self.stats, math.inf, rank or 0)
        self.states, self._open, self._num_started = {}, contextlib.ExitStack(), 0
        for _ in range(num_replicas):
            self.start_replica()
        for number in range(num_requests):
            self.submit([new_state(f"{number}.{choice}", length) for choice in range(num_choices)])

    def submit(self, choices):
        self.states |= {state.id: state for state in choices}
        self._open.enter_context(self.client.submit(choices, self.stats))

    def start_replica(self, max_length=100):
        self._num_started += 1
        report = SimpleNamespace(
            name=self._num_started, identity="model", max_length=max_length, failure=None
        )
        with mock.patch.object(replica_pool, "ReplicaClient", FakeReplica):
            (replica,), _ = self.pool.update([*self.pool.ready_reports(), report])
        self.pool.mark_connected(replica)
        self.client.dispatch_waiting()

    def start_requests(self, index=0, batch_size=None):
        """Takes the oldest requests from the queue, and returns their ids."""
        started = list(self.pool.ready[index].running)[:batch_size]
        self.client.process_outputs(EngineCoreOutputs(started=started))
        return started

    def step(self, index=0, batch_size=None):
        running = self.pool.ready[index].running
        batch = [running[name] for name in self.start_requests(index, batch_size)]
        outputs = [own.commit([len(own.tokens)]) for own in batch]
        for output in outputs:
            if output.finish_reason:
                del running[output.id]
        self.client.process_outputs(EngineCoreOutputs(outputs))

    def kill(self, index=0):
        self.client.fail_over(self.pool.ready[index], "it died")
