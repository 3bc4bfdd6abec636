"""The API's connections to the replicas, as they come and go."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Mapping

import msgspec
import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from outrider.cluster.ipc.messages import Abort, EngineCoreOutputs, EngineCoreRequest
from outrider.cluster.ipc.stats import ReplicaReport
from outrider.cluster.ipc.transport import open_dealer
from outrider.cluster.routing.prefix_affinity import PrefixAffinity
from outrider.workers.control import Command, ControlCall, ControlReply

logger = logging.getLogger(__name__)

_HEARTBEAT_MS = 2000  # a cluster node that is cut off closes no connection
_SILENCE_MS = 20_000


class ReplicaClient:
    """The socket to one replica's engine core, which carries all of its requests."""

    def __init__(self, context: zmq.asyncio.Context, report: ReplicaReport) -> None:
        self.report, self.status = report, report.status
        self.is_connected = False
        self.is_listed = True  # False while it drains: it then still answers what it was sent
        self.tasks: list[asyncio.Task[None]] = []  # cancelled when it closes
        self._decoder = msgspec.msgpack.Decoder(EngineCoreOutputs)
        self._calls = deque[asyncio.Future[list[ControlReply]]]()  # unanswered, oldest first
        self._socket = open_dealer(context, report.endpoint)
        self._socket.heartbeat_ivl, self._socket.heartbeat_timeout = _HEARTBEAT_MS, _SILENCE_MS
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self._monitor = self._socket.get_monitor_socket(events)
        self._socket.connect(report.endpoint.address)

    def send(self, message: EngineCoreRequest | Abort | ControlCall) -> None:
        # The queue has no limit, so this completes at once, even in a task that is being cancelled.
        if not self._socket.closed:
            self._socket.send(msgspec.msgpack.encode(message))

    def control(self, command: Command) -> Awaitable[list[ControlReply]]:
        """Sends the call at once. It gives each rank's reply, or none if the replica goes."""
        self._calls.append(call := asyncio.get_running_loop().create_future())
        self.send(ControlCall(command))
        return asyncio.shield(call)  # a caller that leaves must not cancel what `recv` will set

    async def recv(self) -> EngineCoreOutputs:
        """One step's outputs. It does not yield while more wait, so a busy API merges chunks."""
        message = self._decoder.decode(await self._socket.recv())
        self.status = message.status or self.status
        for replies in message.control_replies:
            self._calls.popleft().set_result(replies)
        return message

    async def next_connection_state(self) -> bool:
        """Waits until the socket connects (True) or disconnects (False)."""
        event = parse_monitor_message(await self._monitor.recv_multipart())["event"]
        return event != zmq.EVENT_DISCONNECTED

    def close(self) -> None:
        for task in self.tasks:
            task.cancel()
        while self._calls:
            self._calls.popleft().set_result([])
        self._socket.disable_monitor()
        self._monitor.close(linger=0)
        self._socket.close()


class ReplicaPool:
    """The replicas that serve this API's model, and the length limit that they set."""

    def __init__(self, identity: str, context_length: int, is_shared: bool = False) -> None:
        """`is_shared` says that other API servers route to them too."""
        self.replicas: dict[str, ReplicaClient] = {}  # by name
        self.connected: list[ReplicaClient] = []  # those that take control calls
        self.ready: list[ReplicaClient] = []  # those that take new requests
        self.max_length = context_length  # of a request: the least among the last ready replicas
        self.has_been_ready = False
        self.down_since: float | None = None  # when the last ready replica went
        self.sees_other_models = False  # during a redeploy
        self._identity = identity
        self._context = zmq.asyncio.Context()
        self._failed: set[str] = set()  # a late report may still say that they work
        self.affinity = PrefixAffinity[str](keeps_new_routes=is_shared)

    def ready_reports(self) -> list[ReplicaReport]:
        return [replica.report for replica in self.ready]

    def choose(
        self, request: EngineCoreRequest, loads: Mapping[ReplicaClient, int]
    ) -> ReplicaClient:
        """Prefix-aware load balancing among the replicas that can hold the whole request."""
        fitting = {
            replica.report.name: load
            for replica, load in loads.items()
            if request.max_length <= replica.report.max_length
        }
        if not fitting:
            return max(loads, key=lambda replica: replica.report.max_length)
        return self.replicas[self.affinity.choose(request.prompt, fitting, request.cache_salt)]

    def update(
        self, reports: list[ReplicaReport]
    ) -> tuple[list[ReplicaClient], list[ReplicaClient]]:
        """Takes in a poll. Returns the new replicas, and the dead ones for the caller to remove."""
        self.sees_other_models = any(report.identity != self._identity for report in reports)
        listed = {report.name: report for report in reports if report.identity == self._identity}
        dead = []
        for name, replica in self.replicas.items():
            replica.report, replica.is_listed = listed.get(name, replica.report), name in listed
            if replica.report.failure or not (replica.is_listed or replica.is_connected):
                dead.append(replica)
        self._failed |= {name for name, report in listed.items() if report.failure}
        new = {
            name: ReplicaClient(self._context, report)
            for name, report in listed.items()
            if name not in self.replicas and name not in self._failed
        }
        self.replicas |= new
        self.update_ready()
        return list(new.values()), dead

    def mark_connected(self, replica: ReplicaClient) -> None:
        replica.is_connected = True
        self.update_ready()

    def remove(self, replica: ReplicaClient) -> None:
        self.replicas.pop(replica.report.name).close()
        self.update_ready()

    def update_ready(self) -> None:
        self.connected = [r for r in self.replicas.values() if r.is_connected and r.is_listed]
        self.ready = [replica for replica in self.connected if not replica.status.num_missing]
        if self.ready:
            self.max_length = min(replica.report.max_length for replica in self.ready)
            if self.down_since is not None:
                logger.info("Generating again after %.0f s", time.monotonic() - self.down_since)
            self.has_been_ready, self.down_since = True, None
        elif self.has_been_ready and self.down_since is None:
            self.down_since = time.monotonic()
