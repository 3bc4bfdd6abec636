"""The router's loop: requests in, plans out; results in, tokens out. One message a step."""

import time
from collections import defaultdict
from dataclasses import dataclass

import msgspec
import zmq

from ..configs.shape import TreeShape
from ..workers.messages import StepResult
from .pages import PageCounts
from .requests import Output, Request
from .scheduler import Scheduler
from .wire import Abort, Channel, Endpoints, has_message, open_socket

STALL_SECONDS = 60  # for one step, however long the prompt that it is part of


@dataclass(frozen=True)
class Status:
    pages: PageCounts
    num_running: int
    num_waiting: int
    num_steps: int
    num_preemptions: int
    num_output_tokens: int
    num_verify_steps: int
    shape: TreeShape
    waiting_since: float | None  # for the ranks' next result

    @property
    def is_stalled(self) -> bool:
        since = self.waiting_since
        return since is not None and time.monotonic() - since > STALL_SECONDS


class Router:
    def __init__(self, scheduler: Scheduler, endpoints: Endpoints) -> None:
        context = zmq.Context()
        self._scheduler = scheduler
        self._clients = open_socket(context, zmq.ROUTER)
        self._clients.bind(endpoints.requests)
        self._rank = Channel(open_socket(context, zmq.PAIR), StepResult)
        self._rank.socket.bind(endpoints.steps)
        self._decoder = msgspec.msgpack.Decoder(Request | Abort)
        self._senders: dict[str, bytes] = {}  # which API replica each request came from
        self._waiting_since: float | None = None
        self.status = self._snapshot()  # replaced whole, so that other threads can read it

    def run(self) -> None:
        poller = zmq.Poller()
        poller.register(self._clients, zmq.POLLIN)
        poller.register(self._rank.socket, zmq.POLLIN)
        while True:
            poller.poll()
            outputs = []
            if has_message(self._rank.socket):
                outputs = self._scheduler.commit(self._rank.receive())
                self._waiting_since = None
            by_sender = self._group(outputs)
            self._read_clients()
            # The ranks come first: the clients can wait a moment, and the GPU should not.
            while plan := self._scheduler.schedule():
                self._rank.send(plan)
            if self._scheduler.in_flight and self._waiting_since is None:
                self._waiting_since = time.monotonic()
            self.status = self._snapshot()
            for sender, own in by_sender.items():
                self._clients.send_multipart([sender, msgspec.msgpack.encode(own)])

    def _read_clients(self) -> None:
        while has_message(self._clients):
            sender, payload = self._clients.recv_multipart()
            message = self._decoder.decode(payload)
            if isinstance(message, Request):
                self._senders[message.id] = sender
                self._scheduler.add(message)
            elif self._senders.pop(message.id, None):
                self._scheduler.abort(message.id)

    def _group(self, outputs: list[Output]) -> dict[bytes, list[Output]]:
        by_sender = defaultdict(list)
        for output in outputs:
            by_sender[self._senders[output.id]].append(output)
            if output.finish_reason:
                del self._senders[output.id]
        return by_sender

    def _snapshot(self) -> Status:
        scheduler = self._scheduler
        return Status(
            scheduler.allocator.counts(),
            len(scheduler.running),
            len(scheduler.waiting),
            scheduler.num_steps,
            scheduler.num_preemptions,
            scheduler.num_output_tokens,
            scheduler.num_verify_steps,
            scheduler.tuner.shape,
            self._waiting_since,
        )
