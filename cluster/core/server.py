"""An engine core behind a ZeroMQ socket: how a replica serves the API's requests."""

import time
from collections import defaultdict

import msgspec
import zmq

from outrider.cluster.core.engine_core import EngineCore
from outrider.cluster.core.remote_executor import RemoteExecutor
from outrider.cluster.ipc.messages import Abort, CoreStatus, EngineCoreOutputs, EngineCoreRequest
from outrider.cluster.ipc.stats import EngineStats, WorkerStats
from outrider.cluster.ipc.transport import has_message, listen
from outrider.configs.engine import EngineConfig
from outrider.workers.control import ControlCall

_QUIET_MS = 100  # without a message, after which online training takes the idle time
_CONTROL_PATIENCE = 10  # times the watchdog's timeout: writing a profile can take minutes


class EngineCoreServer:
    def __init__(self, config: EngineConfig, executor: RemoteExecutor, host: str) -> None:
        self._core = EngineCore(config, executor)
        self._clients, self.endpoint = listen(executor.context, zmq.ROUTER, host)
        self._clients.router_mandatory = True  # so that sending to a dead API server raises
        self._leader = executor.leaders[0]  # groups step together, so the others are close behind
        incoming = EngineCoreRequest | Abort | ControlCall | WorkerStats
        self._decoder = msgspec.msgpack.Decoder(incoming)
        self._worker_stats: dict[int, WorkerStats] = {}
        self._senders: dict[str, bytes] = {}  # the API process that each request came from
        self._replies = defaultdict[bytes, EngineCoreOutputs](EngineCoreOutputs)  # by API process
        self._timeout = config.watchdog_timeout
        self._deadline: float | None = None  # for the current step or call; None while idle
        self.stats = self._snapshot()  # replaced whole, so that other threads can read it

    @property
    def status(self) -> CoreStatus:
        return self._core.status

    @property
    def is_stuck(self) -> bool:
        """The watchdog reads it, from another thread."""
        deadline = self._deadline
        return deadline is not None and time.monotonic() > deadline

    def run(self) -> None:
        core, poller = self._core, zmq.Poller()
        poller.register(self._clients, zmq.POLLIN)
        poller.register(self._leader.socket, zmq.POLLIN)
        is_quiet = False
        while True:
            wait = 0 if is_quiet else _QUIET_MS
            is_quiet = not poller.poll(wait if core.can_train_draft else None)
            if self._deadline is None:
                self._allow(self._timeout)
            if self._leader.poll():
                self._commit()
            self._read_clients()
            self._launch(is_quiet)  # first, as clients can wait for outputs, and the GPU should not
            self._send_replies()

    def _launch(self, is_quiet: bool) -> None:
        core = self._core
        if may_train := core.can_train_draft:
            self._send_replies()
            self._allow(self._timeout * _CONTROL_PATIENCE)
            if is_quiet:
                core.train_draft()
        for request_id in core.launch():
            self._replies[self._senders[request_id]].started.append(request_id)
        if not core.coordinator.in_flight:
            self._deadline = None
        elif may_train:
            self._allow(self._timeout)

    def _allow(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def _commit(self) -> None:
        for output in self._core.commit():
            self._replies[self._senders[output.id]].outputs.append(output)
            if output.finish_reason:
                del self._senders[output.id]
        self._allow(self._timeout)

    def _control(self, sender: bytes, call: ControlCall) -> None:
        """Later messages wait, so a call keeps its place among the sender's requests."""
        while self._core.coordinator.in_flight:
            self._commit()
        self._send_replies()
        self._allow(self._timeout * _CONTROL_PATIENCE)
        self._replies[sender].control_replies.append(self._core.control(call))
        self._replies[sender].status = self.status
        self._allow(self._timeout)

    def _read_clients(self) -> None:
        while has_message(self._clients):
            sender, payload = self._clients.recv_multipart()
            match message := self._decoder.decode(payload):
                case EngineCoreRequest():
                    if message.id in self._senders:  # its sender lost the connection, and is back
                        self._core.abort_request(message.id)
                    self._senders[message.id] = sender
                    self._core.add_request(message)
                case Abort() if self._senders.pop(message.id, None):
                    self._core.abort_request(message.id)
                case ControlCall():
                    self._control(sender, message)
                case WorkerStats():
                    self._worker_stats = self._worker_stats | {message.rank: message}

    def _send_replies(self) -> None:
        self.stats = self._snapshot()  # first, so that it is as new as what a client has heard
        while self._replies:
            sender, reply = self._replies.popitem()
            try:
                self._clients.send_multipart([sender, msgspec.msgpack.encode(reply)])
            except zmq.ZMQError as error:
                if error.errno != zmq.EHOSTUNREACH:
                    raise
                self._abort_requests_of(sender)

    def _abort_requests_of(self, sender: bytes) -> None:
        for request_id in [id_ for id_, own in self._senders.items() if own == sender]:
            del self._senders[request_id]
            self._core.abort_request(request_id)

    def _snapshot(self) -> EngineStats:
        return self._core.coordinator.stats(self._worker_stats)
