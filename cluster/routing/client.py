"""Sends requests to the replicas and streams their text back, through any failover."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence

from msgspec.structs import replace

from outrider.cluster.frontend.output_processor import RequestState
from outrider.cluster.ipc.messages import Abort, EngineCoreOutput, EngineCoreOutputs
from outrider.cluster.metrics.log_format import with_fields
from outrider.cluster.metrics.request_stats import RequestStats
from outrider.cluster.routing.failover import FailoverPolicy
from outrider.cluster.routing.other_servers import OtherServers, RoutingUpdate
from outrider.cluster.routing.replica_pool import ReplicaClient, ReplicaPool
from outrider.cluster.routing.replica_watcher import FetchReports, ReplicaWatcher
from outrider.cluster.routing.request import OutputCollector, RoutedRequest
from outrider.cluster.routing.stream_interval import StreamInterval
from outrider.cluster.routing.weight_manager import WeightManager
from outrider.configs.errors import OutriderError

logger = logging.getLogger(__name__)

_TURN_SECONDS = 0.02  # between the parts of a large batch


class UnavailableError(OutriderError):
    """The server cannot generate at present."""


class EngineClient:
    """Owns the unfinished requests. It calls the pool and the policy, and neither calls back."""

    def __init__(
        self,
        pool: ReplicaPool,
        fetch_reports: FetchReports,
        stats: RequestStats,
        recovery_timeout: float,
        rank: int = 0,  # among the API servers
        is_behind_proxy: bool = False,
        weights: WeightManager | None = None,  # with --enable-weight-updates
    ) -> None:
        self.pool, self.stats, self.rank, self.weights = pool, stats, rank, weights
        self.other_servers = OtherServers(rank)
        self.watcher = ReplicaWatcher(pool, fetch_reports, self)
        self.refusal: str | None = None  # why new requests are refused, once shutdown has begun
        self.requests: dict[str, RoutedRequest] = {}  # by the engine core's id
        self._collectors: set[OutputCollector] = set()  # one for each open HTTP request
        self._policy = FailoverPolicy(pool, self.requests.values(), self.other_servers)
        self._interval = StreamInterval(is_behind_proxy)
        self._next_turn: asyncio.TimerHandle | None = None
        self._recovery_timeout = recovery_timeout
        self._overdue = f"a replica is not back after --recovery-timeout {recovery_timeout:g} s"

    @property
    def num_open_requests(self) -> int:
        return len(self._collectors)

    def check_accepting(self) -> None:
        """Passes even while a replica is being replaced: requests then wait for it."""
        if reason := self.refusal or self._outage():
            raise UnavailableError(reason)

    def check_ready(self) -> None:
        self.check_accepting()
        if not self.pool.ready:
            raise UnavailableError("a replica is being replaced, and requests wait for it")

    async def stream(
        self,
        states: Sequence[RequestState],
        in_metrics: bool = True,
        on_submit: Callable[[], object] = tuple,
    ) -> AsyncGenerator[dict[int, str], None]:
        """Yields the new text of each choice that has advanced, by its index.

        The reader must close the generator, which aborts the choices that have not finished.
        """
        with self.submit(states, self.stats if in_metrics else RequestStats(False)) as collector:
            on_submit()
            next_chunk_time = 0.0
            while collector.texts or not all(state.finish_reason for state in states):
                texts = await collector.take(next_chunk_time)
                if collector.failure:
                    raise UnavailableError(collector.failure)
                now = time.monotonic()
                next_chunk_time = now + self._interval.seconds(len(self._collectors), now)
                yield texts

    @contextlib.contextmanager
    def submit(
        self, states: Sequence[RequestState], stats: RequestStats
    ) -> Iterator[OutputCollector]:
        """Runs the choices of one HTTP request, and aborts the unfinished ones on exit."""
        self.check_accepting()
        collector = OutputCollector(stats)
        self._collectors.add(collector)
        self._interval.on_open(time.monotonic())
        new = {
            state.request.id: RoutedRequest(state, collector, index, state.arrival_time)
            for index, state in enumerate(states)
        }
        self.requests.update(new)
        stats.on_submit(states)
        try:
            self._send(self._policy.assign(new.values()))
            yield collector
        finally:
            self._collectors.remove(collector)
            for request_id, request in new.items():
                if request_id in self.requests:
                    self._remove(request, abort=True)

    def abort(self, rid: str | None) -> None:
        """Ends the choices with this public id, or all. Their clients get the text so far."""
        states = (request.state for request in self.requests.values())
        self._finish([state.final_output("abort") for state in states if rid in (None, state.id)])

    def fail_open_requests(self, reason: str) -> None:
        self.refusal = reason
        for collector in self._collectors:
            collector.fail(reason)

    async def catch_up(self, replica: ReplicaClient) -> None:
        if self.weights:
            await self.weights.catch_up(replica)

    def process_outputs(self, message: EngineCoreOutputs, abort: bool = False) -> None:
        """Detokenizes one step's outputs, and hands their text to the streams."""
        now = time.monotonic()
        for request_id in message.started:
            if request := self.requests.get(request_id):
                request.has_started = True
                request.collector.stats.on_start(request.state)
        for output in message.outputs:
            if request := self.requests.get(output.id):
                try:
                    self._process_output(request, output, now, abort)
                except Exception as error:  # it must not reach the replica's other requests
                    logger.exception("Request %s has an output that cannot be read", output.id)
                    request.collector.fail(f"the output could not be processed: {error!r}")
        self._send(self._policy.after_step())

    def fail_over(self, replica: ReplicaClient, reason: str) -> None:
        """Drops a replica, and moves its requests to the others."""
        self.pool.remove(replica)
        if not self.refusal and (replica.is_listed or replica.report.failure):  # else it drained
            self.stats.num_restarts += 1
            load = sum(request.replica is replica for request in self.requests.values())
            name = with_fields(replica=replica.report.name)
            logger.warning(
                "A replica with %d open requests has failed: %s", load, reason, extra=name
            )
        if given_up := self._policy.fail_over(replica):
            cause = reason.partition("\n")[0].rstrip(":")
            failure = f"this request keeps making replicas fail, and is given up: {cause}"
            self._finish([request.state.final_output("abort", failure) for request in given_up])
        self.dispatch_waiting()

    def take_routing_update(self) -> RoutingUpdate:
        return self._policy.take_update()

    def receive_routing_update(self, rank: int, update: RoutingUpdate) -> None:
        self.other_servers.receive(rank, update)
        for replica, keys in update.new_routes:
            self.pool.affinity.record(replica, keys, self.pool.replicas)

    def dispatch_waiting(self) -> None:
        """Sends the waiting requests that can go, and fails those that have waited too long."""
        self.other_servers.forget_silent()
        self._send(self._policy.assign_waiting())
        if self._policy.has_backlog:
            return
        outage, cutoff = self._outage(), time.monotonic() - self._recovery_timeout
        for request in self.requests.values():
            if not request.replica and (outage or request.waiting_since <= cutoff):
                request.collector.fail(outage or self._overdue)

    def _process_output(
        self, request: RoutedRequest, output: EngineCoreOutput, now: float, abort: bool
    ) -> None:
        state, collector = request.state, request.collector
        if request.replica and (output.tokens or not state.tokens):
            state.weight_version = request.replica.status.version.name
        collector.add(request.index, state.extend(output), bool(state.finish_reason))
        collector.stats.on_step(state, now - request.last_output_time)
        request.last_output_time = now
        if state.finish_reason:  # the engine core cannot see a stop string, and would run on
            self._remove(request, abort=abort or not output.finish_reason)

    def _take_turn(self) -> None:
        self._next_turn = None
        self.dispatch_waiting()

    def _send(self, requests: list[RoutedRequest]) -> None:
        if self._policy.has_backlog and not self._next_turn:
            self._next_turn = asyncio.get_running_loop().call_later(_TURN_SECONDS, self._take_turn)
        for request in requests:
            assert request.replica
            # A replacement may have found less memory free than the replica before it.
            state, limit = request.state, request.replica.report.max_length
            if len(state.request.prompt) + len(state.tokens) < limit:
                max_length = min(state.request.max_length, limit)
                request.replica.send(replace(state.resumed_request(), max_length=max_length))
            else:
                asyncio.get_running_loop().call_soon(self._finish, [state.final_output("length")])

    def _finish(self, outputs: list[EngineCoreOutput]) -> None:
        """Ends requests from the API's side, so their replicas are told to abort them."""
        self.process_outputs(EngineCoreOutputs(outputs), abort=True)

    def _remove(self, request: RoutedRequest, abort: bool) -> None:
        state, collector = request.state, request.collector
        del self.requests[state.request.id]
        self._policy.forget(request)
        if abort and request.replica:
            request.replica.send(Abort(state.request.id))
        seconds = time.monotonic() - state.arrival_time
        collector.stats.on_finish(state, seconds, state.failure or collector.failure)

    def _outage(self) -> str | None:
        """Why a request should fail at once rather than wait for a replica, if it should."""
        if self.pool.connected and not self.pool.ready:
            return "the weights are incomplete: the trainer must send every tensor again"
        if not self.pool.has_been_ready:
            return "the server is starting"
        if self.pool.down_since is None:
            return None
        if self.pool.sees_other_models:
            return "the model has been replaced by another; try again"
        is_overdue = time.monotonic() - self.pool.down_since >= self._recovery_timeout
        return self._overdue if is_overdue else None
